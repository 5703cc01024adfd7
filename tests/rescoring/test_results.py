import gzip
import json
import math
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch

from mmdet_asap.coco.matching import BoxAP, find_overlaps, match_targets
from tests.rescoring.made_up import mean_ap, read_back, run_main, save, scenes
from tests.runs import ROOT, refusal


def command(rescorer, folder, truth, detections, out='out.json'):
    return [
        *('rescore', 'apply', rescorer, '--out', folder / out),
        *('--detections', save(folder / 'results.json', detections)),
        *('--annotations', save(folder / 'truth.json', truth)),
    ]


def applied(rescorer, folder, truth, detections):
    run_main(command(rescorer, folder, truth, detections, 'out.json.gz'))
    return json.loads(gzip.decompress((folder / 'out.json.gz').read_bytes()))


def test_only_the_scores_of_listed_images_change(trained, tmp_path, capsys):
    truth, listed = scenes(range(300, 340), seed=5)
    for index, entry in enumerate(listed):
        entry.update(segmentation={'size': [200, 300], 'counts': 'a\\b'}, note=['é', index])
    stray = dict(score=0.25, image_id='elsewhere', category_id=7, bbox=[1, 2, 3, 4])
    out = applied(trained, tmp_path, truth, [stray, *listed])
    printed = capsys.readouterr().out

    assert out.pop(0) == stray
    for old, new in zip(listed, out, strict=True):
        assert new['score'] != old['score']
        assert list({**new, 'score': old['score']}.items()) == list(old.items())
    before, after = mean_ap(truth, listed), mean_ap(truth, out)
    assert after > before + 10
    assert f'{before:.2f} before, {after:.2f} after' in printed
    assert 'Left 1 detections unchanged' in printed


def test_scores_do_not_depend_on_the_labels(trained, tmp_path, capsys):
    truth, detections = scenes(range(9))
    labelled = applied(trained, tmp_path, truth, detections)
    assert applied(trained, tmp_path, {'images': truth['images']}, detections) == labelled
    assert 'No AP' in capsys.readouterr().out
    truth['categories'].reverse()
    assert applied(trained, tmp_path, truth, detections) == labelled


def test_an_empty_list_stays_empty(trained, tmp_path):
    assert applied(trained, tmp_path, scenes(range(9))[0], []) == []


def test_thousands_of_detections_in_one_image(trained, tmp_path):
    truth, detections = scenes(range(700))
    out = applied(trained, tmp_path, truth, [{**entry, 'image_id': 1} for entry in detections])
    assert len(out) > 2500
    assert all(0 <= entry['score'] <= 1 for entry in out)


@pytest.mark.parametrize('spread', [3, 3000], ids=['in a pile', 'scattered'])
def test_memory_does_not_grow_with_the_pairs_of_one_image(tmp_path, spread):
    truth, _ = scenes([1])
    truth['images'][0].update(width=3100, height=3100)
    corners = np.random.default_rng(0).uniform(0, spread, (2000, 2)).tolist()
    truth['annotations'] = [dict(image_id=1, category_id=7, bbox=[*c, 40, 40]) for c in corners]
    detections = [dict(entry, score=0.5) for entry in truth['annotations']]
    tracemalloc.start()
    try:
        found, objects = read_back(tmp_path, truth, detections)
        targets = match_targets(find_overlaps(found, objects), 2000)
        precision = BoxAP(found, objects)(targets)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert targets == pytest.approx(1) and precision == pytest.approx(600 / 101)
    assert peak < 2000 * 2000 * 7  # less than one IoU for each pair


def test_objects_on_unlisted_images_are_counted(trained, tmp_path, capsys):
    truth, detections = scenes(range(9))
    for entry in truth['annotations']:
        entry['image_id'] += 100
    applied(trained, tmp_path, truth, detections)
    count = len(truth['annotations'])
    assert f'{count} of {count} objects are on images that the' in capsys.readouterr().out


@pytest.mark.parametrize('out', ['out.json', 'out.json.gz'])
def test_only_an_earlier_output_is_replaced(trained, tmp_path, capsys, out):
    truth, detections = scenes(range(9))
    for entries in [], detections[:1], detections, detections:
        run_main(argv := command(trained, tmp_path, truth, entries, out))
    for own in detections, detections[:1], {'mine': 1}:
        before = save(tmp_path / out, own).read_bytes()
        assert 'so it stays' in refusal(capsys, *argv)
        assert (tmp_path / out).read_bytes() == before


def test_applying_needs_torch_and_numpy_alone(trained, tmp_path):
    truth, detections = scenes(range(9))
    absent = 'mmengine mmcv mmdet pycocotools scipy matplotlib PIL cv2'.split()
    script = (
        f'import sys; sys.modules.update(dict.fromkeys({absent}));'
        'from mmdet_asap.cli.main import main; main()'
    )
    arguments = map(str, command(trained, tmp_path, truth, detections))
    subprocess.run([sys.executable, '-c', script, *arguments], check=True, cwd=ROOT)
    alone = json.loads((tmp_path / 'out.json').read_text())
    assert alone == applied(trained, tmp_path, truth, detections) != detections


def test_a_rescorer_for_other_classes_is_refused(trained, tmp_path, capsys):
    truth, detections = scenes(range(9))
    truth['categories'][1]['name'] = 'wolf'
    line = refusal(capsys, *command(trained, tmp_path, truth, detections))
    assert "category 2 is 'wolf'" in line and 'other classes' in line
    assert not (tmp_path / 'out.json').exists()


@pytest.mark.parametrize(
    'out', ['results.json/', 'truth.json/.', 'absent/../results.json', 'soft.json', 'hard.json']
)
def test_an_input_is_never_overwritten(trained, tmp_path, capsys, out):
    argv = command(trained, tmp_path, *scenes(range(9)))
    (tmp_path / 'soft.json').symlink_to('results.json')
    (tmp_path / 'hard.json').hardlink_to(tmp_path / 'results.json')
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert 'also an input' in refusal(capsys, *argv, '--out', f'{tmp_path}/{out}')
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ('change', 'message'),
    [
        (lambda saved: saved.update(format_version=2), 'Upgrade'),
        (lambda saved: saved.pop('format_version'), 'not a rescorer'),
        (lambda saved: saved.update(code=json.loads), 'not a rescorer'),
        (lambda saved: saved['state_dict'].popitem(), 'lacks parts'),
        (lambda saved: saved['settings'].update(type='Linear'), 'bad.pth: model.type'),
        (lambda saved: saved.update(settings='text'), 'lacks parts'),
        (lambda saved: saved['categories'].pop(), 'other categories than its weights'),
        (lambda saved: saved['state_dict']['own_class'].fill_(math.nan), 'not finite'),
    ],
)
def test_a_bad_rescorer_file_is_refused(trained, tmp_path, capsys, change, message):
    saved = torch.load(trained, weights_only=True)
    change(saved)
    torch.save(saved, tmp_path / 'bad.pth')
    assert message in refusal(capsys, *command(tmp_path / 'bad.pth', tmp_path, *scenes(range(9))))


def test_a_cut_or_changed_rescorer_file_is_refused(trained, tmp_path, capsys):
    whole = trained.read_bytes()
    weights = torch.load(trained, weights_only=True)['state_dict']['own_class'].numpy().tobytes()
    argv = command(tmp_path / 'bad.pth', tmp_path, *scenes(range(9)))
    for damaged in b'', whole[: len(whole) // 2], whole.replace(weights, bytes(len(weights))):
        (tmp_path / 'bad.pth').write_bytes(damaged)
        assert 'is damaged' in refusal(capsys, *argv)

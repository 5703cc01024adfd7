"""`mmdet-asap thresholds`, against pycocotools' matches and a search over every cut."""

import copy
import io
import json
from pathlib import Path

import numpy as np
import pytest
from mmengine import Config
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tests.rescoring.made_up import CATEGORIES, run_main, save, scenes
from tests.runs import refusal

pytestmark = pytest.mark.usefixtures('scratch')
COMMAND = ['thresholds', '--detections', 'D.json', '--annotations', 'A.json']


def choose(truth, detections, *flags):
    save(Path('A.json'), truth), save(Path('D.json'), detections)
    run_main([*COMMAND, *flags])
    return json.loads(Path('work_dirs/thresholds/thresholds.json').read_text())


def rates_by_pycocotools(truth, detections, category, iou):
    """A function from a threshold to precision, recall and F1."""
    coco = COCO()
    coco.dataset = copy.deepcopy(truth)
    coco.createIndex()
    run = COCOeval(coco, coco.loadRes(copy.deepcopy(detections)), 'bbox')
    run.params.areaRng, run.params.maxDets = [[0, 1e10]], [10**6]
    run.params.catIds, run.params.iouThrs = [category], np.array([iou])
    run.evaluate()
    images = [image for image in run.evalImgs if image]
    scores, right, ignored, crowd = (
        np.concatenate([np.ravel(image[key]) for image in images])
        for key in ('dtScores', 'dtMatches', 'dtIgnore', 'gtIgnore')
    )

    def rates(threshold):
        said = (scores > threshold) & (ignored == 0)
        hits, objects = (right[said] > 0).sum(), (crowd == 0).sum()
        return hits / max(said.sum(), 1), hits / objects, 2 * hits / (said.sum() + objects)

    return rates


@pytest.mark.parametrize(('precision', 'iou'), [(None, 0.5), (None, 0.85), (0.45, 0.5)])
def test_no_other_threshold_does_better(precision, iou):
    truth, detections = scenes(range(1, 80), 1)
    flags = ['--iou', iou, *(['--precision', precision] if precision else [])]
    result = choose(truth, detections, *flags, '--min-objects', 1)
    assert [row['id'] for row in result['classes']] == [7, 2, 90]
    for row, threshold in zip(result['classes'], result['final_score_thr'], strict=True):
        rates = rates_by_pycocotools(truth, detections, row['id'], iou)
        assert [row['precision'], row['recall'], row['f1']] == pytest.approx(rates(threshold))
        others = [rates(cut) for cut in np.arange(-0.005, 1, 0.01)]
        if precision:
            assert row['recall'] == max(r for p, r, _ in others if p >= precision)
            assert row['precision'] >= precision
        else:
            assert row['f1'] == pytest.approx(max(f1 for *_, f1 in others))


def test_the_printed_line_ends_a_config_and_keeps_its_model(capsys):
    result = choose(*scenes(range(1, 30)))
    line = capsys.readouterr().out.splitlines()[-1]
    Path('mine.py').write_text(f"model = dict(base_type='RetinaNet')\n{line}\n")
    by_name = {row['name']: row['threshold'] for row in result['classes']}
    expected = dict(base_type='RetinaNet', final_score_thr=by_name)
    assert Config.fromfile('mine.py').model == expected
    assert Path('work_dirs/thresholds/thresholds.png').read_bytes().startswith(b'\x89PNG')


def crowded(names, hits):
    """One image. For each class, `hits` has its objects, and (score, right) for each detection."""
    objects, detections = [], []
    for key, (count, found) in enumerate(hits, 1):
        for place in range(count):
            box = dict(image_id=1, category_id=key, bbox=[20 * place, 50 * key, 10, 10])
            objects.append(dict(box, id=len(objects) + 1, area=100, iscrowd=0))
        for place, (score, right) in enumerate(found):
            box = [20 * place, 50 * key + 20 * (not right), 10, 10]
            detections.append(dict(image_id=1, category_id=key, bbox=box, score=score))
    images = [dict(id=1, file_name='1.png', width=9000, height=900)]
    categories = [dict(id=key, name=name) for key, name in enumerate(names, 1)]
    return dict(images=images, annotations=objects, categories=categories), detections


def test_flags_and_names_that_look_like_markup(capsys):
    names = ['[bold]many', r'$\few$', 'missed', 'absent']
    many = [(0.8, True)] * 150 + [(0.6, False)] * 150  # more than COCO's 100 an image
    files = crowded(names, [(150, many), (2, [(0.5, False), (0.3, True)]), (30, []), (0, [])])
    result = choose(*files)
    assert result['final_score_thr'] == pytest.approx([0.7] * 4, abs=0.006)
    flags = [row['flag'] for row in result['classes']]
    assert flags == ['', 'few objects', 'no object found', 'no objects']
    assert result['classes'][0]['f1'] == 1
    printed = capsys.readouterr().out
    assert all(name in printed for name in names) and 'fewer than --min-objects' in printed
    strict = choose(*files, '--precision', 0.9, '--min-objects', 2, '--classes', *names[1::-1])
    assert strict['final_score_thr'] == [1, 0.7]  # in the order of --classes
    assert strict['classes'][0]['flag'] == 'precision not reached'


def test_a_threshold_parts_neighbouring_scores_in_fp32():
    high = np.float32(0.7)
    low = np.nextafter(high, np.float32(0))
    result = choose(*crowded(['a'], [(1, [(float(high), True), (float(low), False)])]))
    assert np.float32(result['final_score_thr'][0]) == low and result['classes'][0]['f1'] == 1


def test_refusals_write_nothing(capsys):
    truth, detections = scenes(range(1, 9))
    save(Path('A.json'), truth), save(Path('D.json'), [])
    assert 'None of the 0 detections' in refusal(capsys, *COMMAND)
    save(Path('D.json'), detections)
    assert "no category 'cow'" in refusal(
        capsys, *COMMAND, '--classes', CATEGORIES[0]['name'], 'cow'
    )
    for own in map(Path, ('thresholds.png', 'thresholds.json')):
        own.write_text(text := '{\n "final_score_thr": [\n  0.5\n ]\n}')
        assert f'{own} is not from' in refusal(capsys, *COMMAND, '--work-dir', '.')
        assert own.read_text() == text and not Path('work_dirs').exists()
    with pytest.raises(SystemExit, match='2'):
        run_main([*COMMAND, '--precision', 90])


def test_crowds_are_named(capsys):
    truth, detections = scenes(range(1, 9))
    save(Path('D.json'), detections)
    for more, cause in ({}, 'crowds, which AP skips'), ({'attributes': {}}, 'is a crowd, as CVAT'):
        crowds = [dict(entry, iscrowd=1, **more) for entry in truth['annotations']]
        save(Path('A.json'), dict(truth, annotations=crowds))
        assert cause in refusal(capsys, *COMMAND)


def test_results_that_were_already_cut_are_refused(capsys):
    truth, detections = crowded(['a'], [(30, [(0.9, True)] * 20 + [(0.3, True)] * 9)])
    save(Path('A.json'), truth), save(Path('D.json'), detections[:20])
    assert 'without final_score_thr' in refusal(capsys, *COMMAND)


def test_a_name_that_the_terminal_cannot_show(monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), 'ascii', write_through=True)
    monkeypatch.setattr('sys.stdout', terminal)
    choose(*crowded(['café'], [(1, [(0.5, True)])]))
    assert rb'caf\xe9' in terminal.buffer.getvalue()

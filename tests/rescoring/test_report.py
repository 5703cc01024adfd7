import json

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

from mmdet_asap.measure.rescoring.report import FILES, cooccurrence, cosine_distances
from mmdet_asap.rescoring.rescorer import Rescorer
from tests.rescoring.made_up import coco_ap, read_back, run_main, save, scenes
from tests.runs import refusal


def test_cooccurrence_counts_the_other_objects(tmp_path):
    truth, _ = scenes([1, 2, 3])
    objects = [(1, 7, 0), (1, 7, 0), (1, 2, 0), (2, 7, 0), (2, 2, 1)]
    truth['annotations'] = [
        dict(image_id=image, category_id=category, iscrowd=crowd, bbox=[0, 0, 9, 9])
        for image, category, crowd in objects
    ]
    matrix = cooccurrence(read_back(tmp_path, truth, [])[1], np.array([0, 1]))
    assert matrix.tolist() == [[0.5, 0.5], [2, 0]]


def test_cosine_distance_ignores_scale():
    before, after = np.array([0.2, 0.4, 1, 0, 3, 4, 0]), np.array([0.1, 0.2, 0, 1, 4, 3, 1])
    distances = cosine_distances(before, after, np.array([0, 2, 2, 4, 6, 7]))
    assert distances == pytest.approx([0, 0, 1, 1 / 25, 0])


def inputs(rescorer, folder, truth, detections):
    results, labels = save(folder / 'r.json', detections), save(folder / 't.json', truth)
    return [rescorer, '--detections', results, '--annotations', labels]


def test_the_report_agrees_with_apply_and_pycocotools(trained, tmp_path):
    truth, detections = scenes(range(20))
    for image in truth['images']:
        Image.new('RGB', (300, 200), (1, 254, 3)).save(tmp_path / image['file_name'])
    files, work = inputs(trained, tmp_path, truth, detections), tmp_path / 'report'
    run_main(['rescore', 'apply', *files, '--out', tmp_path / 'out.json'])
    run_main(['rescore', 'report', *files, '--work-dir', work, '--top=1', '--image-root', tmp_path])
    assert {path.name for path in work.iterdir()} == set(FILES)

    report, out = (json.loads(p.read_text()) for p in (work / 'report.json', tmp_path / 'out.json'))
    for column, entries in ('before', detections), ('after', out):
        ours = {row['id']: row[column] for row in report['classes']}
        assert ours == pytest.approx(coco_ap(truth, entries))
    assert report['AP']['ceiling'] > report['AP']['after'] > report['AP']['before']

    def cosine(image):
        old, new = ([e['score'] for e in f if e['image_id'] == image] for f in (detections, out))
        return np.dot(old, new) / np.linalg.norm(old) / np.linalg.norm(new)

    assert report['most_changed'][0]['image_id'] == min({e['image_id'] for e in out}, key=cosine)
    few = report['most_changed_few'][0]['image_id']
    assert sum(entry['image_id'] == few for entry in out) <= 4
    pixels = np.array(Image.open(work / 'most_changed.png').convert('RGB'))
    assert (pixels == (1, 254, 3)).all(2).mean() > 0.2


def test_names_stay_text(trained, tmp_path, capsys):
    name = r'<b>$\oops$|[x](y)'
    rescorer = Rescorer.load(trained)
    rescorer.categories.update({7: name, 2: 'traffic_light', 90: '[red]'})
    rescorer.save(tmp_path / 'renamed.pth')
    truth, detections = scenes([f'$\\{key}$' for key in range(9)])
    for category in truth['categories']:
        category['name'] = rescorer.categories[category['id']]
    files = inputs(tmp_path / 'renamed.pth', tmp_path, truth, detections)
    run_main(['rescore', 'report', *files, '--work-dir', tmp_path, '--top=1'])
    assert r'| \<b\>\$\\oops\$\|\[x\](y) |' in (tmp_path / 'report.md').read_text()
    printed = capsys.readouterr().out
    assert all(f'| {typed} ' in printed for typed in rescorer.categories.values())


def test_only_an_earlier_report_is_replaced(trained, tmp_path, capsys):
    files = inputs(trained, tmp_path, *scenes(range(3)))
    command = ['rescore', 'report', *files, '--work-dir', tmp_path, '--top=0']
    run_main(command)
    Figure().savefig(tmp_path / 'cooccurrence.png')  # as release 0.1 saved it
    run_main(command)
    Figure().savefig(tmp_path / 'most_changed.png')
    assert 'most_changed.png is not part of' in refusal(capsys, *command)
    for name, text in {
        'report.json': '{"most_changed_few": []}',
        'report.md': '# Rescoring report\n\nIt went well.',
    }.items():
        (tmp_path / name).write_text(text)
        assert f'{name} is not part of a rescoring report' in refusal(capsys, *command)
        assert (tmp_path / name).read_text() == text


def test_a_missing_picture_leaves_no_half_report(trained, tmp_path, capsys):
    files, work = inputs(trained, tmp_path, *scenes(range(9))), tmp_path / 'report'
    line = refusal(
        capsys, 'rescore', 'report', *files, '--work-dir', work, '--image-root', tmp_path
    )
    assert 'Cannot read image' in line
    assert not work.exists()


def test_nothing_to_report_on(trained, tmp_path):
    files = inputs(trained, tmp_path, {'images': scenes([1])[0]['images']}, [])
    run_main(['rescore', 'report', *files, '--work-dir', tmp_path])
    assert 'No AP' in (tmp_path / 'report.md').read_text()

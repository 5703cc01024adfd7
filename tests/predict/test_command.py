"""`mmdet-asap predict`."""

import json
import lzma
import os
import pickle
import sys
from importlib.util import find_spec
from pathlib import Path

import cv2
import numpy as np
import pytest
from pycocotools.coco import COCO

from mmdet_asap import Detector
from mmdet_asap.cli.main import main
from mmdet_asap.predict.drawing import draw
from mmdet_asap.predict.pictures import Video
from tests.predict.models import assert_same, retinanet, scene, write_video
from tests.runs import ROOT, full_disk, refusal, run

pytestmark = pytest.mark.usefixtures('scratch')


@pytest.fixture
def quick(monkeypatch):
    """Spares each run the building of its model."""
    monkeypatch.setattr('mmdet_asap.cli.predict._load', lambda args: retinanet())


def predict(*flags):
    main(['predict', 'demo/retinanet.py', *map(str, flags)])


def folder_of(*names):
    for number, name in enumerate(names):
        Path('in', name).parent.mkdir(parents=True, exist_ok=True)
        Path('in', name).write_bytes(cv2.imencode(Path(name).suffix, scene(number))[1].data)


def saved(out='out'):
    return json.loads(Path(out, 'detections.json').read_text())


def files_in(folder):
    files = (path for path in Path(folder).rglob('[!.]*') if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def assert_holds(coco, image, found):
    entries = [own for own in coco['annotations'] if own['image_id'] == image['id']]
    names = {category['id']: category['name'] for category in coco['categories']}
    corners = np.array([own['bbox'] for own in entries]).reshape(-1, 2, 2).cumsum(1)
    assert entries and corners.reshape(-1, 4) == pytest.approx(found.boxes, abs=0.02)
    assert [own['score'] for own in entries] == pytest.approx(found.scores, abs=1e-5)
    assert [names[own['category_id']] for own in entries] == [
        retinanet().classes[label] for label in found.labels
    ]


def test_it_runs_with_no_data(few_scenes, monkeypatch, capsys):
    (few := Path('few/val2017')).mkdir(parents=True)
    (few / '1.png').symlink_to(few_scenes / 'val2017/000001.png')
    monkeypatch.setattr('mmdet_asap.demo.data_root', lambda: 'few/')
    main(['predict', 'demo/asap_faster_rcnn.py', '--cfg-options', 'model.final_score_thr=0.1'])
    scores = [own['score'] for own in saved('work_dirs/predict')['annotations']]
    assert 0.1 < min(scores) < 0.3 and Path('work_dirs/predict/drawn/1.png').is_file()
    assert all('frames a second' in text for text in capsys.readouterr())


def test_a_folder(quick, capsys):
    names = ['a.bmp', 'a.bmp.png', 'sub/a.PNG', 'sub/東京.png']
    folder_of(*names)
    Path('in/broken.jpg').write_text('not a picture')
    Path('in/clip.MP4').touch()
    with pytest.raises(SystemExit, match='1'):
        predict('--source', 'in', '--out', 'out', '--score-thr', 0.4)
    said = capsys.readouterr().err
    assert 'broken.jpg is damaged' in said and 'Left out in/clip.MP4' in said
    coco = saved()
    assert [image['file_name'] for image in coco['images']] == names
    assert len(COCO('out/detections.json').anns) == len(coco['annotations'])
    for number, image in enumerate(coco['images']):
        assert_holds(coco, image, retinanet()(scene(number)).above(0.4))
    assert sorted(files_in('out/drawn')) == ['a.bmp.png', 'a.bmp.png.png', *names[2:]]
    changed = (cv2.imread('out/drawn/sub/a.PNG') != scene(2)).any(2)
    x1, y1, x2, y2 = retinanet()(scene(2)).boxes[0].astype(int)
    assert changed[y1:y2, x1].all() and changed[y1, x1:x2].all() and not changed.all()


def test_captions_leave_a_crowded_picture_visible():
    picture, found = scene(), retinanet()(scene())
    draw(picture, found._replace(boxes=found.boxes[:, [0, 1, 0, 1]]), retinanet().classes, 256)
    assert len(found.scores) > 30 and 0.05 < (picture != scene()).any(2).mean() < 0.15


def test_nothing_found_and_nothing_drawn(quick):
    folder_of('a.png')
    predict('--source', 'in/a.png', '--out', 'out', '--score-thr', 1, '--no-draw')
    assert os.listdir('out') == ['detections.json'] and saved()['annotations'] == []
    assert saved()['images'] == [dict(id=1, file_name='a.png', width=256, height=192)]


def test_a_video(quick):
    frames = list(Video(write_video(Path('clip.avi'), [scene(number) for number in range(3)])))
    predict('--source', 'clip.avi', '--out', 'out')
    coco, drawn = saved(), Video('out/drawn/clip.mp4')
    assert [image['frame_id'] for image in coco['images']] == [0, 1, 2]
    assert drawn.rate == 12 and [frame.shape for frame in drawn] == [(192, 256, 3)] * 3
    for image, frame in zip(coco['images'], frames, strict=True):
        assert_holds(coco, image, retinanet()(frame).above(0.3))


@pytest.mark.parametrize('source', ['in', 'clip.avi'])
def test_a_stopped_run_keeps_what_it_finished(source, quick, monkeypatch):
    folder_of(*(f'{number}.png' for number in range(5)))
    write_video(Path('clip.avi'), [scene()] * 5)
    detect, calls = Detector._detect, []

    def stopping(*arguments):
        calls.append(None)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return detect(*arguments)

    monkeypatch.setattr(Detector, '_detect', stopping)
    with pytest.raises(SystemExit, match='130'):
        predict('--source', source, '--out', 'out')
    assert {own['image_id'] for own in saved()['annotations']} == {1, 2, 3}
    drawn = files_in('out/drawn') if source == 'in' else list(Video('out/drawn/clip.mp4'))
    assert len(drawn) == len(saved()['images']) == 3


@pytest.mark.parametrize('out', ['in', 'in/sub', 'in/new', '.'])
def test_the_output_may_lie_in_the_source(out, quick):
    folder_of('a.png', 'sub/a.png')
    before = files_in('in')
    for _ in range(2):
        predict('--source', 'in', '--out', out)
        assert [image['file_name'] for image in saved(out)['images']] == ['a.png', 'sub/a.png']
    assert before.items() <= files_in('in').items()


def test_no_file_of_the_users_is_replaced(quick, capsys):
    folder_of('a.png', 'drawn/a.png')
    predict('--source', 'in/a.png', '--out', 'out')
    Path('mine').mkdir()
    Path('mine/detections.json').write_text('{"images": []}')
    before = files_in('.')
    for source, out, cause in [
        ('out/drawn', 'out', 'is also an input'),
        ('in', 'in', 'is also an input'),
        ('in/a.png', 'in', 'so it stays'),
        ('in', 'mine', 'so it stays'),
        ('in', 'in/a.png', 'not a folder'),
        ('missing', 'out', 'does not exist'),
        ('mine', 'out', 'holds no pictures'),
    ]:
        assert cause in refusal(capsys, 'predict', 'c.py', '--source', source, '--out', out)
    assert files_in('.') == before


def test_a_full_disk_is_named_and_earlier_drawings_stay(quick, capsys):
    write_video(Path('clip.avi'), [scene(), scene(1)])
    flags = '--source', 'clip.avi', '--out', 'out', '--score-thr', 1
    predict(*flags)
    before = files_in('out')
    with full_disk(2000), pytest.raises(SystemExit, match='1'):
        predict(*flags)
    assert 'the disk is full' in capsys.readouterr().err and files_in('out') == before


@pytest.mark.skipif(not find_spec('onnxruntime'), reason='needs the export extra')
def test_an_onnx_file_in_tiles_needs_no_torch():
    stored = ROOT / 'tests/released/stored/31329ec/masks.onnx.xz'
    Path('m.onnx').write_bytes(lzma.decompress(stored.read_bytes()))
    cv2.imwrite('wide.png', picture := np.hstack([scene(0), scene(1)]))
    script = 'import sys, mmdet_asap.cli.main as m; m.main(); assert "torch" not in sys.modules'
    flags = '--source', 'wide.png', '--out', 'out', '--tile', 256, '--score-thr', 0
    run(sys.executable, '-c', script, 'predict', 'm.onnx', *flags)
    detector, coco = Detector('m.onnx', tile=256), COCO('out/detections.json')
    found = detector(picture)
    assert found.masks.any() and len(coco.anns) == len(found.masks)
    for entry, mask in zip(coco.anns.values(), found.masks, strict=True):
        assert np.array_equal(coco.annToMask(entry), mask) and entry['area'] == mask.sum()
    assert (cv2.imread('out/drawn/wide.png') != picture).any(2)[found.masks.any(0)].mean() > 0.99
    assert_same(pickle.loads(pickle.dumps(detector))(picture), found)

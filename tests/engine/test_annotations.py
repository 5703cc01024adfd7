import json
import shutil

import pytest

from mmdet_asap.cli.main import main
from mmdet_asap.engine.data_errors import data_errors
from tests.runs import DEMO, refusal


@pytest.fixture
def edited(few_scenes, scratch, tmp_path):
    """Turns an edit of the annotation file's text into the command that tests on the result."""

    def command(edit):
        root = shutil.copytree(few_scenes, tmp_path / 'data', symlinks=True)
        path = root / 'annotations/instances_val2017.json'
        path.write_text(edit(path.read_text()), encoding='utf-8')
        return ['test', DEMO, '--data-root', str(root), '--work-dir', 'work']

    return command


@pytest.mark.parametrize(
    ('edit', 'cause'),
    [
        (lambda text: text[:100], 'not plain UTF-8 JSON'),
        (lambda text: text.replace('.png', '.jpg'), 'No such file'),
        (lambda text: text.replace('"bbox"', '"box"'), "not in COCO format: 'bbox' is missing"),
        (lambda text: text.replace(': 256', ': "256"'), 'a number is null or in quotes'),
        (lambda text: text.replace('"iscrowd"', '"crowd"'), "no number under 'iscrowd'"),
        (lambda text: text.replace('"name": "', '"name": "my '), "none of the config's classes"),
        (lambda text: text.replace('"image_id": 1,', '"image_id": "1",'), "image_id '1', but"),
        (lambda text: json.dumps({**json.loads(text), 'images': []}), 'an empty data set'),
    ],
)
def test_a_faulty_file_is_one_line(capsys, edited, edit, cause):
    assert cause in refusal(capsys, *edited(edit))


def test_classes_in_another_order_get_a_warning(edited, tmp_path):
    def reverse(text):
        coco = json.loads(text)
        return json.dumps({**coco, 'categories': coco['categories'][::-1]})

    main(edited(reverse))
    log = next(tmp_path.glob('work/*/*.log')).read_text()
    assert "Label 0 is 'ellipse' in the config, but 'cross' in the annotation file" in log


def test_a_missing_class_gets_a_warning_and_its_detections_one_line(capsys, edited, tmp_path):
    command = edited(lambda text: text.replace('"cross"', '"plus"'))
    assert 'predicts a label past' in refusal(capsys, *command)
    log = next(tmp_path.glob('work/*/*.log')).read_text()
    assert "Label 4 is 'cross' in the config, but absent in the annotation file" in log


def test_a_fault_in_other_code_keeps_its_traceback():
    with pytest.raises(KeyError), data_errors():
        {}['bbox']

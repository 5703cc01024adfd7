import pytest
import torch
from matplotlib.figure import Figure

from mmdet_asap.errors import InputError
from mmdet_asap.measure import machine, subjects
from mmdet_asap.measure.report import Column, Report, Table, escape, show
from tests.measure.benchmarks import saved


def test_a_users_name_stays_text(tmp_path, capsys):
    name = '[red]a|b<i>_c_'
    report = Report('fps', tmp_path)
    columns = [Column('name', 'Name'), Column('ms', 'ms'), Column('ap', 'mAP')]
    report.put(Table('t', 'T', columns, [dict(name=name, ms=1234.56)]))
    report.print()
    assert name in capsys.readouterr().out
    assert saved('fps', tmp_path)['tables']['t']['rows'] == [dict(name=name, ms=1234.56)]
    markdown = (tmp_path / 'fps.md').read_text()
    assert (
        '- | ----: |\n' + r'| \[red\]a\|b\<i\>\_c\_ | 1,235 |' in markdown and 'mAP' not in markdown
    )


@pytest.mark.parametrize(
    'value, text', [(0.012345, '0.0123'), (12.345, '12.3'), (12000, '12,000'), (None, '')]
)
def test_figures_show_three_digits(value, text):
    assert show(value) == text


def test_a_failed_write_leaves_the_old_file(tmp_path):
    report = Report('fps', tmp_path)
    report.write('file', lambda path: path.write_text('old'))
    with pytest.raises(ZeroDivisionError):
        report.write('file', lambda path: path.write_text('half') / 0)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {'file': 'old'}


def test_a_long_run_saves_on_its_way(monkeypatch):
    done, summaries = [], []
    monkeypatch.setattr(subjects.time, 'monotonic', lambda: 200 * len(done))
    write, report = lambda: summaries.append(len(done)), Report('fps', '.')
    subjects.over_images(5, done.append, subjects.Inputs(), report, write)
    assert summaries == [2, 4, 5]


@pytest.mark.parametrize(
    ('text', 'escaped'),
    [
        ('traffic_light', 'traffic_light'),
        ('__init__ _a', r'\_\_init\_\_ \_a'),
        (r'<b>$\x$|[a](b)*', r'\<b\>\$\\x\$\|\[a\](b)\*'),
        ('a\n# b\x1b', 'a # b '),
    ],
)
def test_names_stay_text(text, escaped):
    assert escape(text) == escaped


@pytest.mark.parametrize(
    ('name', 'text'),
    [
        ('nms.md', '# benchmark nms\n\nMy notes.'),
        ('nms.json', '{"complete": true, "environment": {}, "tables": {}}'),
        ('nms_boxes.png', None),
    ],
)
def test_only_an_earlier_reports_files_are_replaced(tmp_path, monkeypatch, name, text):
    monkeypatch.undo()  # Pictures are really drawn here.
    (tmp_path / 'nms_mine.png').write_text('mine')
    for _ in range(2):
        report = Report('nms', tmp_path, ['boxes', 'kept'])
        report.environment = machine.describe(torch.device('cpu'), ['torch'])
        report.plot('boxes', Figure((1, 1)))
        Figure((1, 1)).savefig(tmp_path / 'nms_kept.png', dpi=90)  # as release 0.1 saved it
    if text:
        (tmp_path / name).write_text(text)
    else:
        Figure((1, 1)).savefig(tmp_path / name)
    with pytest.raises(InputError, match=f'{name} is not an output'):
        Report('nms', tmp_path, ['boxes'])

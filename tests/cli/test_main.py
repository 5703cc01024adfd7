import errno
import signal
import subprocess
import sys

import pytest

from mmdet_asap.cli.main import main
from mmdet_asap.files import replacing
from tests.runs import DEMO, ROOT, refusal, run


def test_help_needs_no_stack():
    script = """
import contextlib, sys
from mmdet_asap.cli.main import main
sys.modules.update(dict.fromkeys(['torch', 'mmengine', 'mmcv', 'mmdet']))
for command in ['--version', 'setup', 'demo', 'test', 'train', 'benchmark', 'kernels', 'rescore']:
    with contextlib.suppress(SystemExit):
        main([command, '--help'])
"""
    assert run(sys.executable, '-c', script).count('usage: ') == 7


@pytest.mark.parametrize('command', ['demo', 'test a.py', 'train a.py', 'benchmark fps', 'kernels'])
def test_a_missing_stack_is_named(tmp_path, command):
    # Without `site`, Python finds no installed package.
    line = [sys.executable, '-S', '-m', 'mmdet_asap', *command.split()]
    env = {'PYTHONPATH': str(ROOT)}
    done = subprocess.run(line, capture_output=True, text=True, cwd=tmp_path, env=env)
    (error,) = done.stderr.splitlines()
    assert done.returncode == 1 and '`mmdet-asap setup`' in error


@pytest.mark.parametrize(
    'argv',
    [[], ['tset'], ['test', DEMO, '--cfg-options', 'a'], ['test', DEMO, '--cfg-options', 'a=[1,']],
)
def test_a_malformed_command_prints_the_usage(capsys, argv):
    with pytest.raises(SystemExit, match='2'):
        main(argv)
    assert 'usage: mmdet-asap' in capsys.readouterr().err


@pytest.mark.parametrize('number', [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize('wrapped', [False, True])
def test_a_stop_is_one_line_and_leaves_no_partial_file(
    tmp_path, capsys, monkeypatch, number, wrapped
):
    def apply(args):
        with replacing(args.out) as scratch:
            scratch.write_text('half')
            try:
                signal.raise_signal(number)
            finally:
                if wrapped:
                    raise RuntimeError('DataLoader worker exited unexpectedly')

    monkeypatch.setattr('mmdet_asap.cli.rescore._apply', apply)
    usual = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
    before = signal.signal(number, usual)  # nohup, or a shell's `&`, may have it ignored.
    try:
        with pytest.raises(SystemExit, match='130'):
            main(
                [
                    'rescore',
                    'apply',
                    'r',
                    '--detections=d',
                    '--annotations=a',
                    f'--out={tmp_path}/o',
                ]
            )
    finally:
        assert signal.signal(number, before) == usual
    assert capsys.readouterr().err == 'mmdet-asap: interrupted.\n'
    assert not list(tmp_path.iterdir())


def test_a_failed_write_in_any_library_is_one_line(capsys, monkeypatch):
    def command(_):
        raise OSError(errno.ENOSPC, 'No space left on device', 'run.log')

    monkeypatch.setattr('mmdet_asap.cli.train.main', command)
    assert 'No space left on device (run.log)' in refusal(capsys, 'train')


def test_an_output_that_is_an_input_is_refused(tmp_path, capsys):
    found = tmp_path / 'D.json'
    found.write_text('[]')
    command = ['rescore', 'apply', 'r.pth', '--annotations', 'A.json', '--detections', found]
    assert 'is also an input' in refusal(capsys, *command, '--out', f'{found}/')


def test_explain_prints_a_row_for_each_part(capsys):
    main(['explain', 'demo/greedy_faster_rcnn.py'])
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ['rpn_head', 'RPNHead', 'proposals', 'proposals,', 'once', 'accelerated'] in rows
    assert ['backbone', 'ResNet', 'layers', '-'] in [row[:4] for row in rows]

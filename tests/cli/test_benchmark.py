import sys

import pytest

from mmdet_asap.cli.main import main
from tests.measure.benchmarks import demo
from tests.runs import DEMO, ROOT, refusal, run

TWO_SCALES = ['--cfg-options', 'model.type=mmdet_asap.two_scale']


def test_the_tool_shows_its_flags():
    assert '--parts' in run(sys.executable, ROOT / 'tools/benchmark.py', 'nms', '--help')


@pytest.mark.parametrize(
    'argv, cause',
    [
        (['fps', DEMO, '--device', 'cuda:99'], 'cuda:99 is not there'),
        (['fps', DEMO, '--device', 'gpu'], 'Give cpu, cuda or cuda:N'),
        (['fps', DEMO, DEMO, DEMO, '--checkpoints', 'a', 'b'], '2 checkpoints for 3 configs'),
        (['fps', DEMO, '--checkpoint', 'missing.pth'], 'missing.pth is not a file'),
        (['fps', DEMO, '--images', 'nowhere'], 'holds no pictures'),
        (['fps', '--data-root', 'nowhere'], 'does not exist'),
        (['sweep', demo('retinanet')], 'has no RPNHead'),
        (['sweep', DEMO, *TWO_SCALES], 'only `benchmark fps`'),
        (['nms', '--work-dir', __file__], 'Give another --work-dir'),
    ],
)
def test_a_mistake_gets_one_line(argv, cause, capsys, tmp_path, scratch):
    assert cause in refusal(capsys, 'benchmark', *argv)
    assert not list(tmp_path.rglob('*.json'))


@pytest.mark.parametrize(
    'argv, cause',
    [
        (['sweep', '--gammas', '0.3', 'nan'], "'nan' is not a number from 0 to 1"),
        (['fps', '--max-iter', '0'], "'0' is not a whole number from 1"),
        (['nms', '--sizes', '2000000'], 'from 2 to 1,000,000'),
        (['sweep', 'a.py', 'b.py'], 'sweep takes one config'),
        (['fps', 'a.py', 'b.py', '--compare'], '--compare takes one config'),
        (['fps', '--compare', '--fuse-conv-bn'], 'not allowed with'),
        (['fps', 'a.py', 'a.pth'], '--checkpoints'),
    ],
)
def test_a_bad_flag_is_named(argv, cause, capsys):
    with pytest.raises(SystemExit, match='2'):
        main(['benchmark', *argv])
    assert cause in capsys.readouterr().err

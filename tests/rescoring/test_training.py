import json
import sys

import pytest
import torch

from mmdet_asap.rescoring.rescorer import Rescorer
from mmdet_asap.rescoring.results import rescore_results
from tests.rescoring.made_up import CATEGORIES, run_main, save, scenes, train_command
from tests.runs import ROOT, refusal, run


def options(*settings, epochs=2):
    return ['--cfg-options', f'train_cfg.max_epochs={epochs}', *settings]


def log(work_dir):
    return ''.join(path.read_text() for path in work_dir.glob('*/*.log'))


def logged(work_dir, key):
    lines = [line for path in work_dir.glob('*/*/scalars.json') for line in path.open()]
    return [record[key] for record in map(json.loads, lines) if key in record]


def test_the_default_gains_and_is_saved_as_plain_data(trained):
    saved = torch.load(trained, weights_only=True)
    assert saved['format_version'] == 1
    assert saved['settings']['type'] == 'PairwiseRescorer'
    assert [(c['id'], c['name']) for c in saved['categories']] == [
        (c['id'], c['name']) for c in CATEGORIES
    ]
    assert saved['validation']['after'] > saved['validation']['before'] + 10
    assert saved['validation']['after'] == max(logged(trained.parent, 'val/AP'))
    assert 'WARNING - A rescorer' not in log(trained.parent)
    assert f'Skipped {len(scenes([201, 202], 3)[1])} detections' in log(trained.parent)


def test_without_a_gain_the_scores_stay(data, tmp_path, capsys):
    truth, _ = scenes(range(101, 121))
    perfect = [{**entry, 'score': 0.9} for entry in truth['annotations']]
    val, results = save(tmp_path / 'v.json', truth), save(tmp_path / 'r.json', perfect)
    run_main(train_command(data, tmp_path, '--val-detections', results, *options(), val=val))
    assert 'no gain' in log(tmp_path)
    files = ['--detections', results, '--annotations', val, '--out', tmp_path / 'out.json']
    run_main(['rescore', 'apply', tmp_path / 'rescorer.pth', *files])
    assert 'Kept the original scores' in capsys.readouterr().out
    assert json.loads((tmp_path / 'out.json').read_text()) == perfect


def test_a_resumed_run_ends_as_an_unbroken_one(data, tmp_path, capsys):
    flags = options('default_hooks.checkpoint.max_keep_ckpts=9', epochs=4)
    run_main(train_command(data, tmp_path / 'whole', *flags))
    resume = ['--resume', tmp_path / 'whole' / 'epoch_2.pth']
    run_main(train_command(data, tmp_path / 'resumed', *resume, *flags))
    assert not (tmp_path / 'resumed' / 'epoch_2.pth').exists()
    whole, resumed = (Rescorer.load(tmp_path / n / 'rescorer.pth') for n in ('whole', 'resumed'))
    assert resumed.validation == whole.validation
    assert whole.validation['epoch'] > 2
    torch.testing.assert_close(resumed.network.state_dict(), whole.network.state_dict())

    other = train_command(data, tmp_path / 'whole', '--resume', *flags, 'model.hidden_size=8')
    assert 'other settings' in refusal(capsys, *other)


def test_the_papers_schedule_lowers_the_rate_and_stops(data, tmp_path):
    # At this rate AP never moves.
    flags = options(
        'optim_wrapper.optimizer.lr=1e-20',
        'model.hidden_size=4',
        'selection.decay_after=2',
        'selection.stop_after=5',
        'default_hooks.logger.interval=1',
        epochs=9,
    )
    run_main(train_command(data, tmp_path, '--config', 'rescoring/bigru_attention.py', *flags))
    rates = [rate / 1e-20 for rate in logged(tmp_path, 'lr')]
    assert rates == pytest.approx([1, 1, 1, 0.2, 0.2, 0.04])
    assert Rescorer.load(tmp_path / 'rescorer.pth').validation['epoch'] == 1


def test_a_large_set_gets_fewer_epochs(data, tmp_path):
    run_main(train_command(data, tmp_path, *options('max_images=250', epochs=9)))
    assert (tmp_path / 'last_checkpoint').read_text().endswith('epoch_3.pth')


def test_the_seed_may_be_left_to_chance_and_a_stray_setting_is_named(data, tmp_path):
    run_main(train_command(data, tmp_path, *options('randomness.seed=None', 'lr=1', epochs=1)))
    assert 'no use for these settings: lr.' in log(tmp_path)
    assert Rescorer.load(tmp_path / 'rescorer.pth').validation['epoch'] == 1


def test_torchrun_trains_on_two_ranks(data, tmp_path):
    torchrun = [sys.executable, '-m', 'torch.distributed.run', '--nnodes=1', '--nproc_per_node=2']
    rendezvous = ['--rdzv-backend=c10d', '--rdzv-endpoint=127.0.0.1:0', '--local-addr=127.0.0.1']
    command = train_command(data, tmp_path, *options(epochs=3))[1:]
    assert 'GPU number: 2' in run(*torchrun, *rendezvous, ROOT / 'tools' / 'rescore.py', *command)
    rescored = rescore_results(tmp_path / 'rescorer.pth', data / 'all.json.gz', data / 'val.json')
    assert rescored.box_ap(rescored.scores) == pytest.approx(rescored.rescorer.validation['after'])


@pytest.mark.parametrize(
    ('flags', 'message'),
    [
        (['--cfg-options', 'model.type=Linear'], 'is no rescorer'),
        (['--cfg-options', 'model.depth=3'], "'depth'"),
        (['--cfg-options', 'selection.patience=3'], "'patience'"),
        (['--cfg-options', 'batch_size=0'], 'batch_size is 0'),
        (['--cfg-options', 'selection.stop_after=-1'], 'stop_after is -1'),
        (['--cfg-options', 'model.dropout=much'], "dropout is 'much'"),
        (['--cfg-options', 'train_cfg.val_interval=0'], 'val_interval is 0'),
        (['--config', 'retinanet.py'], "not a rescorer's config"),
    ],
)
def test_bad_settings_are_refused(data, tmp_path, capsys, flags, message):
    assert message in refusal(capsys, *train_command(data, tmp_path, *flags))


def test_useless_data_is_refused_before_anything_is_written(data, tmp_path, capsys):
    def refused(**files):
        return refusal(capsys, *train_command(data, tmp_path / 'work', **files))

    detections = scenes(range(1, 141))[1]
    fractions = [{**entry, 'bbox': [280, 180, 5, 5]} for entry in detections]
    assert 'matches a box' in refused(detections=save(tmp_path / 'a.json', fractions))
    assert 'has no detection' in refused(detections=save(tmp_path / 'a.json', []))
    assert 'outfile_prefix' in refused(detections='out.pkl')
    assert 'Image 1 is in both' in refused(val='train.json.gz')
    assert not (tmp_path / 'work').exists()

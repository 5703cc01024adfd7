"""Through `rescore train`, whose Runner is the quickest."""

import shutil
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from mmengine.hooks import CheckpointHook

import mmdet_asap
from mmdet_asap.engine.checkpoints import read_checkpoint
from tests.rescoring.made_up import run_main, save, scenes, train_command
from tests.runs import full_disk, refusal

pytestmark = pytest.mark.usefixtures('scratch')
PAIRWISE = mmdet_asap.config('rescoring/pairwise.py')


@pytest.fixture
def command(tmp_path):
    train, val = scenes(range(1, 5), 1), scenes(range(11, 15), 2)
    save(tmp_path / 'train.json.gz', train[0])
    save(tmp_path / 'val.json', val[0])
    save(tmp_path / 'all.json.gz', train[1] + val[1])

    def command(*flags, work_dir='w', epochs=1):
        options = ['--cfg-options', f'train_cfg.max_epochs={epochs}']
        return train_command(tmp_path, work_dir, *flags, *options)

    return command


def keep(*settings):
    return ['--cfg-options', *(f'default_hooks.checkpoint.{setting}' for setting in settings)]


def names(folder):
    return sorted(path.name for path in Path(folder).glob('*.pth'))


@pytest.mark.parametrize('config', ['w/pairwise.py', 'pairwise.py', PAIRWISE])
def test_the_dump_spares_the_config_its_base_and_a_namesake(command, config):
    Path('w').mkdir()
    Path('w/pairwise.py').write_text(text := f'_base_ = {PAIRWISE!r}  # mine')
    Path('pairwise.py').write_text("_base_ = 'w/pairwise.py'")
    run_main(command('--config', config))
    assert Path('w/pairwise.py').read_text() == text
    (dump,) = Path('w').glob('2*.py')
    assert 'max_epochs=1' in dump.read_text()


def test_the_dump_replaces_an_earlier_one_unless_that_is_the_config(command):
    run_main(command())
    run_main(command(epochs=2))
    run_main(command('--config', 'w/pairwise.py'))
    assert 'max_epochs=2' in Path('w/pairwise.py').read_text()


@pytest.mark.parametrize('name', ['epoch_2.pth', 'rescorer.pth'])
def test_training_does_not_replace_the_weights_that_it_starts_from(command, capsys, name):
    Path('w').mkdir()
    torch.save({'state_dict': {}}, f'w/{name}')
    line = refusal(capsys, *command('--cfg-options', f'load_from=w/{name}', epochs=2))
    assert f'{name} is also an input' in line
    assert names('w') == [name]


def test_a_checkpoint_that_cannot_be_written_costs_no_older_one(command, capsys, monkeypatch):
    def after_train_epoch(hook, runner, stock=CheckpointHook.after_train_epoch):
        with ExitStack() as stack:
            if runner.epoch == 2:
                stack.enter_context(full_disk(20_000))
            stock(hook, runner)

    monkeypatch.setattr(CheckpointHook, 'after_train_epoch', after_train_epoch)
    assert 'epoch_3.pth: File too large' in refusal(
        capsys, *command(*keep('max_keep_ckpts=1'), epochs=3)
    )
    assert names('w') == ['epoch_2.pth']
    assert read_checkpoint('w/epoch_2.pth')['meta']['epoch'] == 2


def test_resuming_elsewhere_removes_nothing_from_the_first_run(command):
    best = keep('save_best=val/AP', 'rule=greater', 'max_keep_ckpts=1')
    run_main(command(*best))
    checkpoint = read_checkpoint('w/epoch_1.pth')
    checkpoint['message_hub']['runtime_info']['best_score'] = -1  # So the next one is better.
    torch.save(checkpoint, 'w/epoch_1.pth')
    shutil.copytree('w', 'copy')
    run_main(command('--resume', 'copy/epoch_1.pth', *best, work_dir='copy', epochs=2))
    assert names('w') == ['best_val_AP_epoch_1.pth', 'epoch_1.pth', 'rescorer.pth']
    assert {'best_val_AP_epoch_2.pth', 'epoch_1.pth', 'epoch_2.pth'} < set(names('copy'))


@pytest.mark.parametrize('name', ['epoch_1.pth', 'rescorer.pth'])
def test_only_an_earlier_trainings_weights_are_replaced(command, capsys, name):
    run_main(command())
    run_main(command())
    torch.save({'state_dict': {'mine': 1}}, f'w/{name}')
    assert f'{name} is not a' in refusal(capsys, *command())
    assert read_checkpoint(f'w/{name}') == {'state_dict': {'mine': 1}}

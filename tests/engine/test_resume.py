from fractions import Fraction
from pathlib import Path

import pytest
import torch
from mmengine import Config
from mmengine.runner import find_latest_checkpoint

from mmdet_asap.engine import allow_list
from mmdet_asap.engine.resume import choose_start
from mmdet_asap.errors import InputError
from tests.runs import cut

pytestmark = pytest.mark.usefixtures('scratch')


def save(path, step, time='20250102_000000', **more):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    weight = torch.full([64], 7, dtype=torch.uint8)
    torch.save({'meta': {'iter': step, 'time': time}, 'weight': weight, **more}, path)


def resumed(**settings):
    cfg = Config({'work_dir': 'w', 'load_from': 'start.pth', **settings})
    choose_start(cfg, 'auto')
    assert cfg.resume and cfg.load_from is None
    return str(Path(find_latest_checkpoint('w')).relative_to(Path.cwd()))


@pytest.mark.parametrize(
    'pointer', [None, '', '\0\0', 'w/epo', 'w/epoch_9.pth', '/old/epoch_10.pth']
)
def test_the_newest_whole_checkpoint_is_found_whatever_the_pointer_says(pointer):
    for step in (9, 10, 11, 12):
        save(f'w/epoch_{step}.pth', step)
    save('w/epoch_36.pth', 36, time='20250101_000000')  # from an earlier run
    cut('w/epoch_12.pth')
    garbled = Path('w/epoch_11.pth')
    garbled.write_bytes(garbled.read_bytes().replace(b'\7' * 64, bytes(64)))
    if pointer is not None:
        Path('w/last_checkpoint').write_text(pointer)
    assert resumed() == 'w/epoch_10.pth'


def test_the_hooks_own_folder_and_names_are_searched():
    save('out/w/step-007.pt', 7)
    hook = dict(
        type='CheckpointHook', out_dir=Path('out').absolute(), filename_tmpl='step-{:03d}.pt'
    )
    assert resumed(default_hooks=dict(checkpoint=hook)) == 'out/w/step-007.pt'


def test_with_nothing_to_resume_training_starts_from_its_weights():
    cfg = Config({'work_dir': 'w', 'load_from': 'start.pth'})
    choose_start(cfg, 'auto')
    assert (cfg.resume, cfg.load_from) == (False, 'start.pth')


def test_damage_alone_does_not_start_anew():
    save('w/iter_1.pth', 1)
    cut('w/iter_1.pth')
    with pytest.raises(InputError, match='Every checkpoint.*is damaged'):
        resumed()


@pytest.mark.skipif(not allow_list.SUPPORTED, reason='this torch opens any pickle')
def test_a_refused_checkpoint_is_not_passed_over_as_damaged():
    save('w/epoch_1.pth', 1)
    save('w/epoch_2.pth', 2, note=Fraction(1, 3))
    with pytest.raises(InputError, match='Fraction'):
        resumed()

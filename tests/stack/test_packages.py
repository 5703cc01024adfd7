import pytest

from mmdet_asap.errors import BuildError
from mmdet_asap.stack import packages


@pytest.fixture
def pip_calls(monkeypatch):
    calls = []
    monkeypatch.setattr(packages, 'pip', lambda *arguments: calls.append(' '.join(arguments)))
    return calls


def break_opencv(folder, monkeypatch, message, library):
    monkeypatch.setattr('ctypes.util.find_library', lambda _: library)
    (folder / 'cv2.py').write_text(f'raise ImportError({message!r})')
    monkeypatch.setenv('PYTHONPATH', str(folder))


def test_opencv_without_libgl_becomes_headless(tmp_path, monkeypatch, pip_calls):
    break_opencv(tmp_path, monkeypatch, 'libGL.so.1: cannot open shared object file', None)
    packages.ensure_opencv()
    (call,) = pip_calls
    assert call.startswith('install --force-reinstall --no-deps opencv-python-headless')


def test_opencv_with_another_fault_is_left_alone(tmp_path, monkeypatch, pip_calls):
    break_opencv(tmp_path, monkeypatch, 'numpy.core.multiarray failed to import', 'libGL.so.1')
    with pytest.raises(BuildError, match='multiarray'):
        packages.ensure_opencv()
    assert not pip_calls


def test_pkg_resources_is_installed_only_if_mmengine_needs_it(monkeypatch, pip_calls):
    def lookup(_):
        raise ModuleNotFoundError(name='pkg_resources')

    packages.ensure_config_lookup()
    assert not pip_calls
    monkeypatch.setattr('mmengine.utils.get_installed_path', lookup)
    packages.ensure_config_lookup()
    assert pip_calls == ['install setuptools<82']


def test_an_mmcv_for_another_torch_points_to_a_rebuild(monkeypatch):
    monkeypatch.setitem(packages.sys.modules, 'mmcv.ops', None)
    with pytest.raises(BuildError, match='--rebuild-mmcv'):
        packages.versions()

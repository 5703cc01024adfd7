"""Pictures, folders and videos as people have them."""

import os
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

from mmdet_asap.errors import InputError
from mmdet_asap.predict.pictures import Video, pictures_in, read_picture
from mmdet_asap.predict.sources import read_ahead
from tests.predict.models import write_video
from tests.runs import cut

BGR = np.uint8([[[200, 30, 30], [30, 200, 30], [30, 30, 200]], [[9] * 3, [128] * 3, [240] * 3]])
BGR = BGR.repeat(32, 0).repeat(32, 1)
RGB = Image.fromarray(BGR[:, :, ::-1])
GREY = np.dstack([RGB.convert('L')] * 3)


def turned(path):
    exif = Image.Exif()
    exif[0x0112] = 6  # A viewer turns it clockwise.
    RGB.rotate(90, expand=True).save(path, exif=exif)


@pytest.mark.parametrize(
    ('name', 'save', 'expected'),
    [
        ('grey.png', RGB.convert('L').save, GREY),
        ('grey alpha.png', RGB.convert('LA').save, GREY),
        ('alpha.png', RGB.convert('RGBA').save, BGR),
        ('palette.png', RGB.quantize().save, BGR),
        ('deep.png', lambda path: cv2.imwrite(str(path), BGR * np.uint16(257)), BGR),
        ('deep.tif', lambda path: cv2.imwrite(str(path), BGR * np.uint16(257)), BGR),
        ('cmyk.jpg', RGB.convert('CMYK').save, BGR),
        ('cmyk.tiff', RGB.convert('CMYK').save, BGR),
        ('turned.JPG', turned, BGR),
        ('turned.png', turned, BGR),
        ('Straße 東京.jpeg', lambda path: RGB.save(path, progressive=True), BGR),
        (os.fsdecode(b'latin \xe9.bmp'), RGB.save, BGR),
        ('really a png.jpg', lambda path: RGB.save(path, 'PNG'), BGR),
    ],
    ids=lambda value: ascii(value) if isinstance(value, str) else '',
)
def test_each_kind_of_file_gives_the_picture(name, save, expected, tmp_path):
    save(tmp_path / name)
    (path,) = pictures_in(tmp_path)
    picture = read_picture(path)
    assert picture.dtype == np.uint8 and picture.shape == expected.shape
    assert abs(picture.astype(int) - expected)[16::32, 16::32].max() <= 3


def test_what_cannot_be_read_is_named_and_the_rest_goes_on(tmp_path):
    for name in ('a.jpg', 'cut.png', 'huge.png', 'z.png'):
        RGB.save(tmp_path / name)
    cut(tmp_path / 'cut.png')
    content = (tmp_path / 'huge.png').read_bytes()
    header = b'IHDR' + struct.pack('>II', 40_000, 40_000) + content[24:29]
    crc = struct.pack('>I', zlib.crc32(header))
    (tmp_path / 'huge.png').write_bytes(content[:12] + header + crc + content[33:])
    (tmp_path / 'empty.jpg').touch()
    (tmp_path / 'gone.jpg').symlink_to('nowhere')
    (tmp_path / 'phone.HEIC').write_text('ftypheic')
    os.mkfifo(tmp_path / 'pipe.jpg')
    errors = []
    names = [name for name, _ in read_ahead(tmp_path, errors.append)]
    assert names == [str(tmp_path / 'a.jpg'), str(tmp_path / 'z.png')]
    causes = [
        'cut.png is damaged',
        'empty.jpg is damaged',
        'gone.jpg: No such file',
        'huge.png is too large',
        'phone.HEIC is damaged, or in a format',
        'pipe.jpg: It is not a file',
    ]
    for cause, error in zip(causes, errors, strict=True):
        assert cause in str(error)
    with pytest.raises(InputError, match=causes[0]):
        list(read_ahead(tmp_path))


def test_a_folder_is_listed_in_order_without_other_files(tmp_path):
    wanted = ['a.jpg/inside.png', 'b.PNG', 'linked/far.jpg', 'sub/deep/c.webp']
    others = ['notes.txt', 'Thumbs.db', 'clip.mp4', '._b.PNG', '.cache/d.jpg']
    (tmp_path / 'far').mkdir()
    (root := tmp_path / '.root').mkdir()
    (root / 'linked').symlink_to(tmp_path / 'far')
    (tmp_path / 'far/loop').symlink_to(root)
    for name in wanted + others:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    assert pictures_in(root) == [root / name for name in wanted]


def test_a_video_gives_its_frames_and_names_damage(tmp_path):
    path = write_video(tmp_path / 'take:1 é.AVI', [np.full_like(BGR, 8 * n) for n in range(30)])
    frames = list(read_ahead(path))
    assert [name for name, _ in frames] == list(range(30))
    assert [round(picture.mean() / 8) for _, picture in frames] == list(range(30))
    os.truncate(path, path.stat().st_size * 3 // 4)
    errors = []
    assert 0 < len(list(read_ahead(path, errors.append))) < 27
    assert 'of its 30 frames' in str(*errors)
    path.write_text('no video')
    with pytest.raises(InputError, match='is damaged'):
        list(read_ahead(path))
    with pytest.raises(InputError, match='not UTF-8'):
        Video(path.rename(tmp_path / os.fsdecode(b'\xe9.avi')))

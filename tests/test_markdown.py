import pytest

from mmdet_asap.markdown import escape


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

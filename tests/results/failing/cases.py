import time


def test_sum():
    total = sum([1, 2])
    assert total == 4


def test_lists():
    assert list(range(3)) == [0, 1, 3]


def test_hang():
    time.sleep(600)

import errno
import os

import pytest

from eaacd_vllm.cli.common import files
from eaacd_vllm.errors import UserError


def test_a_full_disk_leaves_the_old_file_whole(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    files.write(path := tmp_path / "items.csv", "marks")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(UserError, match="Cannot write .*items.csv: No space left"):
        files.write(path, "new")
    assert [each.read_text() for each in tmp_path.iterdir()] == ["marks"]


def test_a_replaced_file_keeps_its_permissions_and_its_link(tmp_path):
    (private := tmp_path / "private").touch(0o600)
    (link := tmp_path / "link").symlink_to(private)
    files.write(link, "é")
    assert private.read_bytes() == "é".encode() and private.stat().st_mode & 0o777 == 0o600

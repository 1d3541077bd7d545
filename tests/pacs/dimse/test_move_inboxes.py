import os

from bodyrange.pacs.dimse.retrieve_scu import MoveInboxes
from bodyrange.settings import Settings


def test_inbox_is_removed_if_instance_arrives_during_removal(tmp_path, monkeypatch):
    remove_directory = os.rmdir

    def deliver_and_remove(*args, **kwargs):
        monkeypatch.setattr(os, "rmdir", remove_directory)
        (directory / "late").touch()
        remove_directory(*args, **kwargs)

    with MoveInboxes(Settings(data_dir=tmp_path)).open_inbox("1.2"):
        (directory,) = (tmp_path / "moves").iterdir()
        monkeypatch.setattr(os, "rmdir", deliver_and_remove)
    assert not directory.exists()

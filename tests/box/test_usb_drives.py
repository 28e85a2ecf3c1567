import json

from phacobox.box import host, usb_drives


def test_only_fat_usb_partitions_other_than_the_setup_drive_are_listed(monkeypatch):
    def make_partition(path, fstype, label=None):
        return {"path": path, "fstype": fstype, "label": label}

    disks = [
        {"tran": "nvme", "children": [make_partition("/dev/nvme0n1p1", "vfat")]},
        {"tran": "usb", "children": [make_partition("/dev/sda1", "vfat", "PHACOBOOT")]},
        {
            "tran": "usb",
            "children": [
                make_partition("/dev/sdb1", "ntfs"),
                make_partition("/dev/sdb2", "exfat", "MY"),
            ],
        },
        {"tran": "usb", **make_partition("/dev/sdc", "vfat")},
    ]
    monkeypatch.setattr(host, "read_command_output", lambda *_: json.dumps({"blockdevices": disks}))
    assert usb_drives.list_partitions() == {"/dev/sdb2": "exfat", "/dev/sdc": "vfat"}

"""The EDID for HDMI receivers that have none. An HDMI source sends no video without one."""

import struct

# CTA-861 video codes. 1080p50 and 1080p60 are more than a CSI bridge on two lanes can carry.
VIDEO_CODES = (34, 33, 32, 4, 19, 1)  # 1080p30, 1080p25, 1080p24, 720p60, 720p50, 640×480
FULL_HD_30 = bytes.fromhex("011d 8018 7138 2d40 582c 4500 000e 2100 001e")  # 74.25 MHz, 2200×1125
SRGB = bytes.fromhex("ee91 a354 4c99 260f 5054")
RANGE_LIMITS = bytes.fromhex("0000 00fd 00 173d 0f2e 08 000a") + b" " * 6  # 23-61 Hz, 80 MHz


def build_edid() -> bytes:
    base = b"".join([
        bytes.fromhex("00ff ffff ffff ff00"),
        struct.pack(">H", 0x31D8), bytes(6), bytes([1, 2025 - 1990]),  # maker LNX, as the kernel's
        bytes([1, 3, 0x80, 51, 27, 120, 0x0E]), SRGB,  # version 1.3, digital, gamma 2.2
        bytes([0x20, 0, 0]), b"\x01" * 16,  # 640×480, which every receiver must take
        FULL_HD_30,
        b"\0\0\0\xfc\0Phacobox\n    ",
        RANGE_LIMITS,
        b"\0\0\0\x10" + bytes(14),
        b"\x01",  # extension blocks
    ])  # fmt: skip
    blocks = b"".join([
        bytes([0x40 | len(VIDEO_CODES), *VIDEO_CODES]),
        bytes.fromhex("65 030c00 1000"),  # HDMI, at address 1.0.0.0; no audio is offered
        bytes.fromhex("e2 00 ca"),  # either range of levels, and no overscan
    ])  # fmt: skip
    extension = bytes([2, 3, 4 + len(blocks), 0xB1]) + blocks
    return _append_checksum(base) + _append_checksum(extension)


def _append_checksum(block: bytes) -> bytes:
    return block.ljust(127, b"\0") + bytes([-sum(block) % 256])

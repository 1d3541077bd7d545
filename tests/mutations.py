"""Random corruption typical of disks, networks and faulty writers."""

import struct

LENGTHS = (0, 1, 3, 0x4141, 0xFFFF, 0x7FFF_FFFF, 0xFFFF_FFFE, 0xFFFF_FFFF)
MARKERS = (
    b"SQ",
    b"UN",
    b"OB",
    b"ZX",
    b"\xfe\xff\x00\xe0",
    b"\xfe\xff\x0d\xe0",
    b"\xfe\xff\xdd\xe0",
    b"\xe0\x7f\x10\0",
)


def apply_mutations(data, rng):
    """Return ``data`` with one to three mutations chosen by ``rng``, a ``random.Random``."""
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        offset, size = rng.randrange(len(data) + 1) & ~1, rng.choice([1, 2, 4, 8, 30])
        match rng.randrange(7):
            case 0:
                data[offset : offset + size] = rng.randbytes(size)
            case 1:
                data[offset : offset + 4] = struct.pack("<I", rng.choice(LENGTHS))
            case 2:
                marker = rng.choice(MARKERS)
                data[offset : offset + len(marker)] = marker
            case 3:
                del data[offset : offset + size]
            case 4:
                data[offset:offset] = data[offset : offset + size]
            case 5:
                data[offset : offset + size] = bytes(size)
            case _:
                del data[max(offset, len(data) * 3 // 4) :]
    return bytes(data)

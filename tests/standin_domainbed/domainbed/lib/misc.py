import zlib


class Tee:
    pass


def seed_hash(*parts):
    return zlib.crc32(repr(parts).encode())

import os

from infra.storage.manifest import Manifest


def flip(path):
    """Change one bit, and leave the size and the modification time as they were."""
    before = path.stat()
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def delete(path):
    path.unlink()


def ran(result):
    return [name for name, stage in result["stages"].items() if stage["status"] == "ran"]


def read_whole(uri):
    """This raises unless every file of the output matches its checksum."""
    return {name: file.read() for name, file in Manifest.load(str(uri)).files.items()}


def disk_bytes(paths):
    """A file that has several names counts once."""
    stats = [path.stat() for path in paths if path.is_file()]
    return sum({stat.st_ino: stat.st_size for stat in stats}.values())

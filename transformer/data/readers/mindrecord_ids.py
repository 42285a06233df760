"""Write the token ids in a set of ModelZoo's MindRecord files to a text file.

Each line has the source ids, a tab and the target ids. `mindrecord.py` runs this script in a
separate process, because MindSpore's reader takes seconds to load and may crash on a damaged file.
"""

from __future__ import annotations

import sys

from mindspore.mindrecord import FileReader


def main(first_shard: str, output: str) -> None:
    columns = [f"{side}_eos_{part}" for side in ("source", "target") for part in ("ids", "mask")]
    reader = FileReader(first_shard, num_consumer=1, columns=columns)
    with open(output, "w") as stream:
        for row in reader.get_next():
            sides = (row[ids][row[mask] > 0] for ids, mask in (columns[:2], columns[2:]))
            stream.write("\t".join(" ".join(map(str, side.tolist())) for side in sides) + "\n")
    reader.close()


if __name__ == "__main__":
    main(*sys.argv[1:])

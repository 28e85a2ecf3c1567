"""`phacobox dataset`: convert a public data set for `phacobox train`."""

import argparse
import sys

from tqdm import tqdm

from phacobox.datasets.cadis import CADIS
from phacobox.datasets.cataract_1k import CATARACT_1K
from phacobox.datasets.converter import convert_dataset, find_labelled_images
from phacobox.datasets.masks import LABELS

LAYOUTS = {"cataract-1k": CATARACT_1K, "cadis": CADIS}


def run(arguments: argparse.Namespace) -> None:
    layout = LAYOUTS[arguments.set]
    pairs, unlabelled_count = find_labelled_images(arguments.folder, layout)
    with tqdm(total=len(pairs), unit=" frames", disable=None) as bar:
        writer = convert_dataset(pairs, layout, arguments.out, bar.update)
    if unlabelled_count:
        print(f"Images without labels, left out: {unlabelled_count}.", file=sys.stderr)
    surgeries = len({pair.surgery for pair in pairs})
    print(f"Wrote {arguments.out}. Frames: {len(pairs)}. Surgeries: {surgeries}.")
    for label in LABELS:
        print(f"  {label:22} {writer.frame_counts[label]:6}")
    print(f"{layout.title} is by {layout.credit}. {layout.terms}")

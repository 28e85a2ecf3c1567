"""`phacobox compare`: learning curves and a tidy table from many results."""

import argparse
import sys

from phacobox.cohort.comparison import METRICS_FILE, PAGE_FILE, write_comparison
from phacobox.cohort.loader import load_cohort, remove_duplicates
from phacobox.surgery.ratings import read_ratings


def run(arguments: argparse.Namespace) -> None:
    all_cases = load_cohort(arguments.results)
    names = [case.name for case in all_cases]
    ratings = read_ratings(arguments.ratings, names) if arguments.ratings else {}
    cases = remove_duplicates(all_cases, ratings)
    if duplicate_count := len(all_cases) - len(cases):
        notice = f"Left out, as copies of another recording: {duplicate_count} of the cases."
        print(notice, file=sys.stderr)
    for notice in write_comparison(arguments.out, cases, ratings):
        print(notice, file=sys.stderr)
    page, table = arguments.out / PAGE_FILE, arguments.out / METRICS_FILE
    print(f"Compared {len(cases)} cases: {page}, {table}")

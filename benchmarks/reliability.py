"""Prints how often claims are true, by their probability."""

from itertools import pairwise
from statistics import fmean

from counterview.evaluation.metrics.calibration_error import compute_auroc

BIN_EDGES = (0, 0.2, 0.4, 0.6, 0.8, 1.01)


def print_reliability(label, claims):
    """`claims` is a list of (probability, is_true). Each bin shows its mean probability, true share and size."""
    bins = [[claim for claim in claims if low <= claim[0] < high] for low, high in pairwise(BIN_EDGES)]
    cells = ["{:.0%}: {:.0%} of {}".format(*map(fmean, zip(*rows)), len(rows)) if rows else "" for rows in bins]
    false_mean = fmean([p for p, is_true in claims if not is_true] or [float("nan")])
    print(label, *cells, f"AUROC {compute_auroc(claims)}", f"mean of the false {false_mean:.0%}", sep=" | ")

"""Compares the execution modes on many random programs, and reports those that fail or crash."""

import argparse
import sys
import time
from collections import Counter

from tests.fuzz.campaign import Campaign, case_at, outcomes, shrink


def run(campaign, options):
    verdicts, failed, done, began = Counter(), [], 0, time.monotonic()
    numbers = range(options.programs)
    for number, outcome in outcomes(campaign, numbers):
        done += 1
        if isinstance(outcome, str):
            failed.append(number)
            print(f"=== program {number} of seed {options.seed}\n{outcome}", flush=True)
        else:
            verdicts.update(outcome)
        if done % 500 == 0:
            print(f"{done} programs in {time.monotonic() - began:.0f} s", flush=True)
        if time.monotonic() - began > 60 * options.minutes:
            break
    for (what, verdict), count in sorted(verdicts.items()):
        print(f"{what:20}{verdict:26}{count:6}")
    print(f"{done} programs in {time.monotonic() - began:.0f} s, of which {len(failed)} failed")
    if failed:
        print(f"See one by adding --show N or --shrink N, for N in {failed}")
    return bool(failed)


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    parser.add_argument("--programs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--minutes", type=float, default=float("inf"), help="stop after this long")
    parser.add_argument("--nested", action="store_true", help="nest control flow in each one")
    parser.add_argument("--small-loops", action="store_true", help="give each one a small loop")
    parser.add_argument("--compiled-torch", action="store_true", help="compare that mode too")
    parser.add_argument("--torch-device", help="where the torch modes run, such as cuda")
    parser.add_argument("--lanes", action="store_true", help="vectorize each over unlike members")
    parser.add_argument("--show", type=int, metavar="N", help="print this program")
    parser.add_argument("--shrink", type=int, metavar="N", help="simplify this failing program")
    options = parser.parse_args()
    campaign = Campaign(*(getattr(options, name) for name in Campaign._fields))
    if options.show is not None:
        return print(case_at(campaign, options.show))
    if options.shrink is not None:
        return shrink(campaign, options.shrink)
    return run(campaign, options)


if __name__ == "__main__":
    sys.exit(main())

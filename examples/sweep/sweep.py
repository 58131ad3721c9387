"""Tune a classifier of handwritten digits: python sweep.py [SITE]"""

import sys
from itertools import product

from sklearn.datasets import load_digits
from sklearn.model_selection import cross_val_score, train_test_split
from sklearn.svm import SVC

from jobyard import Executor

COSTS = 0.1, 1, 10
WIDTHS = 1e-4, 1e-3, 1e-2


def validate(images, digits, **settings):
    return cross_val_score(SVC(**settings), images, digits, cv=3).mean(), settings


def fit_best(trials, images, digits):
    _, settings = max(trials, key=lambda trial: trial[0])
    return SVC(**settings).fit(images, digits)


def main(site="local"):
    data = load_digits(return_X_y=True)
    images, test_images, digits, test_digits = train_test_split(*data, random_state=0)
    with Executor(on=site, memory="500M", time="10m", cache=True) as pool:
        trials = [
            pool.submit(validate, images, digits, C=cost, gamma=width)
            for cost, width in product(COSTS, WIDTHS)
        ]
        best = pool.options(time="30m").submit(fit_best, trials, images, digits)
        for score, settings in (trial.result() for trial in trials):
            print(f"{score:.3f}  {settings}")
    model = best.result()
    score = model.score(test_images, test_digits)
    print(f"C={model.C}, gamma={model.gamma}: {score:.3f} on new digits")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""What XGBoost and LightGBM keep in their files and act on, but Treelite passes over."""

import re
import tempfile
from pathlib import Path

import numpy as np
import treelite

# In a LightGBM split's decision_type: whether it is categorical, and which values it takes as missing.
_CATEGORICAL, _MISSING, _ZERO, _NAN = 0b0001, 0b1100, 0b0100, 0b1000
_SPLITS = re.compile(rb"(^split_feature=([\d ]*)$.*?^decision_type=)([\d ]*)$", re.MULTILINE | re.DOTALL)
LIGHTGBM_ZERO = 1e-35  # it takes anything this small for zero

# XGBoost writes one as a string: in JSON, after UBJSON's mark and length, or after the old binary format's length.
_COUNT = rb'(?:"\s*:\s*"|SL.{8}|.\x00{7})(\d+)'


def read_lightgbm(path: Path) -> tuple[treelite.Model, list[int]]:
    """The forest, and the features in which a zero means a missing value. The caller must turn those into NaN."""
    text = path.read_bytes().replace(b"\r\n", b"\n")
    if b"\nend of trees" not in text:  # Treelite would serve the trees that are there
        raise ValueError("it lacks the line 'end of trees'")
    features: dict[bool, set[int]] = {True: set(), False: set()}  # by whether a split takes zero as missing

    def with_nan_for_zero(tree: re.Match[bytes]) -> bytes:
        decisions = []
        for feature, decision in zip(map(int, tree[2].split()), map(int, tree[3].split()), strict=True):
            zero_is_missing = decision & (_CATEGORICAL | _MISSING) == _ZERO
            if decision & (_CATEGORICAL | _MISSING):  # to the others, NaN and zero are the same
                features[zero_is_missing].add(feature)
            decisions.append(b"%d" % (decision & ~_MISSING | _NAN if zero_is_missing else decision))
        return tree[1] + b" ".join(decisions)

    text = _SPLITS.sub(with_nan_for_zero, text)
    if mixed := features[True] & features[False]:
        raise ValueError(f"only some trees take a zero in feature {min(mixed)} as missing; train all of them alike")
    if not features[True]:
        return treelite.frontend.load_lightgbm_model(path), []
    with tempfile.NamedTemporaryFile() as rewritten:
        rewritten.write(text)
        rewritten.flush()
        return treelite.frontend.load_lightgbm_model(rewritten.name), sorted(features[True])


class XgboostSettings:
    """The few settings that matter here, found without parsing the trees a second time."""

    def __init__(self, path: Path) -> None:
        self._content = path.read_bytes()
        found = re.search(rb'type\\?": ?\\?"(?:XGB\w*?)?(classifier|regressor)', self._content, re.IGNORECASE)
        # Saved by XGBClassifier or its kin, whose `predict` differs from a Booster's.
        self.is_estimator = b"scikit_learn" in self._content
        self.is_classifier = found[1].lower() == b"classifier" if self.is_estimator and found else None

    def stop_at_best_iteration(self, forest: treelite.Model) -> None:
        """Silences the trees that were grown after it. Nothing changes unless the training stopped early."""
        if b"best_iteration" not in self._content:
            return
        header = forest.get_header_accessor()
        groups = set(zip(header.get_field("target_id"), header.get_field("class_id"), strict=True))
        if re.search(b"best_ntree_limit" + _COUNT, self._content, re.DOTALL):  # XGBoost 1 wrote the product
            trees = self._count(b"best_ntree_limit")
        else:
            trees = (self._count(b"best_iteration") + 1) * self._count(b"num_parallel_tree")
        for index in range(trees * len(groups), forest.num_tree):
            tree = forest.get_tree_accessor(index)
            for field in ("leaf_value", "leaf_vector"):
                if len(values := tree.get_field(field)):
                    tree.set_field(field, np.zeros_like(values))

    def _count(self, key: bytes) -> int:
        if found := re.search(key + _COUNT, self._content, re.DOTALL):
            return int(found[1])
        raise ValueError(
            f"its {key.decode()} cannot be read; save it as JSON, or set the parameter use_best_iteration to false"
        )

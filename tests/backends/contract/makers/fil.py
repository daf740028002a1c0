"""Each library trains a forest and gives its own predictions. Treelite only converts scikit-learn's."""

import lightgbm
import numpy as np
import treelite
import xgboost
from sklearn.ensemble import RandomForestClassifier

from tests.backends.contract.forms import FEATURES, THRESHOLD

_FEATURES = np.random.default_rng(0).standard_normal((300, FEATURES), np.float32)
_AMOUNTS = _FEATURES @ np.arange(FEATURES)
_THREE_CLASSES = np.digitize(_AMOUNTS, [-2, 2])


def _runner(predict):
    return lambda inputs: {"output__0": predict(inputs["input__0"]).astype(np.float32)}


def xgboost_probabilities(form, folder):
    forest = xgboost.XGBClassifier(n_estimators=5, n_jobs=1).fit(_FEATURES, _THREE_CLASSES)
    forest.save_model(folder / "xgboost.json")
    return _runner(forest.predict_proba)


def xgboost_regression(form, folder):
    forest = xgboost.XGBRegressor(n_estimators=5, n_jobs=1).fit(_FEATURES, _AMOUNTS)
    forest.save_model(folder / "xgboost.ubj")
    return _runner(forest.predict)


def lightgbm_threshold(form, folder):
    forest = lightgbm.LGBMClassifier(n_estimators=30, n_jobs=1, verbose=-1).fit(_FEATURES, _AMOUNTS > 0)
    forest.booster_.save_model(folder / "model.txt")
    return _runner(lambda features: forest.booster_.predict(features) > THRESHOLD)


def sklearn_labels(form, folder):
    forest = RandomForestClassifier(n_estimators=5, random_state=0).fit(_FEATURES, _THREE_CLASSES)
    treelite.sklearn.import_model(forest).serialize(folder / "checkpoint.tl")
    return _runner(forest.predict)

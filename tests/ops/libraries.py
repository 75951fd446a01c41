"""Other libraries' code on tensors. A script, as SciPy reads its switch when first imported."""

import sys

import numpy as np
import scipy.special
import scipy.stats
import sklearn
from sklearn.datasets import load_wine
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge

import tensord as td


def results(x, y):
    pca = PCA(3, svd_solver="full").fit(x)
    ridge = Ridge(solver="svd").fit(x[:, 1:], x[:, 0])
    lda = LinearDiscriminantAnalysis().fit(x, y)
    return {
        "PCA": pca.transform(x),
        "PCA's variance": pca.explained_variance_ratio_,
        "PCA by covariance": PCA(3, svd_solver="covariance_eigh").fit_transform(x),
        "Ridge": ridge.predict(x[:, 1:]),
        "LDA": lda.transform(x),
        "LDA's classes": lda.predict(x),
        "LDA's probabilities": lda.predict_proba(x),
        "softmax": scipy.special.softmax(x / 100, axis=1),
        "zscore": scipy.stats.zscore(x, ddof=1),
    }


def compare(session):
    x, y = load_wine(return_X_y=True)
    wanted = results(x, y)
    session.update(x=x, y=y)
    with sklearn.config_context(array_api_dispatch=True):
        found = results(session["x"], session["y"])
    for name, result in found.items():
        assert isinstance(result, td.Tensor), name
        np.testing.assert_allclose(result, wanted[name], 1e-6, 1e-8, err_msg=name, strict=True)
    return len(found)


if __name__ == "__main__":
    with td.local() as client, client.session(compile=sys.argv[1]) as session:
        print(compare(session), "agree")

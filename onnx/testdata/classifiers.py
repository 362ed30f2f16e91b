"""Write scikit-learn classifiers as skl2onnx exports them, and their answers: python classifiers.py FOLDER."""

import json
import sys
from pathlib import Path

import numpy as np
from skl2onnx import to_onnx
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier

x = np.random.default_rng(0).standard_normal((60, 4), dtype=np.float32)
numbers = np.array([40, -1, 7])[x[:, :3].argmax(axis=1)]
words = np.array(["zebra", "Äpfel", "cat"])[x[:, :3].argmax(axis=1)]
cases = {}
for name, classifier, y in [
    ("logistic", LogisticRegression(), numbers),
    ("binary", LogisticRegression(), numbers == 7),
    ("forest", RandomForestClassifier(5, random_state=0), words),
    ("neighbours", KNeighborsClassifier(3), words),
    ("only_map", LogisticRegression(), words),
]:
    model = to_onnx(classifier.fit(x, y.astype(int) if name == "binary" else y), x[:1])
    if name == "only_map":
        del model.graph.output[0]
    Path(sys.argv[1], f"{name}.onnx").write_bytes(model.SerializeToString())
    cases[name] = {
        "x": x[:5].ravel().tolist(),
        "classes": [str(c) for c in classifier.classes_],
        "labels": [str(c) for c in classifier.predict(x[:5])],
        "scores": classifier.predict_proba(x[:5]).ravel().tolist(),
    }
print(json.dumps(cases))

import json

import pytest

from tests.data.helpers import levels, loaded, plain, refused, unlabelled

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")


def publish(folder, split, labels):
    images = [{"bytes": plain(level), "path": f"{split}{level}.png"} for level in range(len(labels))]
    features = {"label": {"names": ["zebra", "ant", "moth"], "_type": "ClassLabel"}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    (folder / "data").mkdir(exist_ok=True)
    table = pa.table({"image": images, "label": labels}, metadata=metadata)
    pq.write_table(table, folder / "data" / f"{split}-00000-of-00001.parquet")


def test_a_hugging_face_data_set_keeps_its_class_order_and_may_withhold_test_labels(tmp_path):
    publish(tmp_path, "train", [1, 0, 1])
    publish(tmp_path, "validation", [2])
    publish(tmp_path, "test", [-1, -1])
    data = loaded(tmp_path)
    assert (data.train.classes, data.train.labels.tolist()) == (("zebra", "ant", "moth"), [1, 0, 1])
    assert (data.evaluation, data.test.labels.tolist()) == ("validation", [2])
    assert [entry.file for entry in data.skipped] == ["test0.png", "test1.png"]
    assert levels(unlabelled(tmp_path)) == [0, 1, 2, 0, 0, 1]
    publish(tmp_path, "test", [0, -1])
    with refused("row 2, has no label"):
        loaded(tmp_path)

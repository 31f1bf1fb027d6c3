"""What tfadam writes is what TensorFlow reads."""

import io
import struct
import tempfile

import cramjam
import hypothesis.extra.numpy as hnp
import hypothesis.strategies as st
import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf
from hypothesis import given
from support import STATE, WEIGHTS, contents

from tfadam import checkpoint
from tfadam._cli import main
from tfadam.checkpoint._formats.tensorflow import sorted_table


@pytest.fixture
def prefix(tmp_path):
    checkpoint.write(tmp_path / "model[1].ckpt-7", WEIGHTS, STATE)
    return tmp_path / "model[1].ckpt-7"


names = st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1, max_size=12)


arrays = hnp.arrays(
    st.sampled_from(["f2", "f4", "f8", "i1", "i8", "u2", "?", "c8"]), hnp.array_shapes(min_dims=0, min_side=0)
)


@given(st.dictionaries(names, arrays.map(np.transpose), min_size=1, max_size=4))
def test_what_we_write_is_what_tensorflow_and_safetensors_read(weights):
    with tempfile.TemporaryDirectory() as folder:
        checkpoint.write(f"{folder}/a", weights)
        reader = tf.train.load_checkpoint(f"{folder}/a")
        assert contents({key: np.asarray(reader.get_tensor(key)) for key in weights}) == contents(weights)
        assert main(["convert", f"{folder}/a", f"{folder}/b.safetensors"]) == 0
        assert contents(safetensors.numpy.load_file(f"{folder}/b.safetensors")) == contents(weights)
        assert main(["convert", f"{folder}/b.safetensors", f"{folder}/c"]) == 0
        assert contents(checkpoint.read(f"{folder}/c").tensors) == contents(weights)


def test_many_tensors_fill_several_index_blocks(tmp_path):
    weights = {f"{'layer/' * 20}{i}": np.float32(i) for i in range(5000)} | {"words": np.array(["é", ""])}
    checkpoint.write(tmp_path / "a", weights)
    reader, ours = tf.train.load_checkpoint(str(tmp_path / "a")), checkpoint.read(tmp_path / "a").tensors
    assert all(reader.get_tensor(key) == ours[key] == weights[key] for key in list(weights)[:-1:97])
    assert reader.get_tensor("words").tolist() == ours["words"].tolist() == ["é".encode(), b""]


@pytest.mark.parametrize("excess", [False, True])
def test_snappy_blocks_and_their_limit(tmp_path, monkeypatch, excess):
    prefix, write_raw = tmp_path / "a", sorted_table._write_block

    def write_compressed(file, records):
        write_raw(raw := io.BytesIO(), records)
        block = sorted_table.varints(1 << 31) if excess else bytes(cramjam.snappy.compress_raw(raw.getvalue()[:-5]))
        handle = sorted_table.varints(file.tell(), len(block))
        file.write(block + b"\1" + struct.pack("<I", sorted_table.masked(sorted_table.crc32c(block + b"\1"))))
        return handle

    monkeypatch.setattr(sorted_table, "_write_block", write_compressed)
    checkpoint.write(prefix, WEIGHTS, force=True)
    if excess:
        with pytest.raises(checkpoint.CheckpointError, match="limit"):
            checkpoint.read(prefix)
    else:
        assert tf.train.load_variable(str(prefix), "global_step") == 2
        assert contents(checkpoint.read(prefix).tensors) == contents(WEIGHTS)

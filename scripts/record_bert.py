"""Train a tiny BERT with BERT's own model and optimizer, for the test that resumes it in transformers.

Run it on Python 3.7 with tensorflow 1.15.5, protobuf<3.21 and bert-tensorflow 1.0.1.
"""

from pathlib import Path

import numpy as np
import tensorflow as tf
from bert import modeling, optimization

FOLDER = Path(__file__).resolve().parent.parent / "tests" / "fixtures" / "bert"
STOP = 10

random = np.random.RandomState(0)
words = random.randint(0, 11, (2 * STOP, 8, 5))
targets = random.randn(2 * STOP, 8, 4).astype(np.float32)

tf.set_random_seed(0)
config = modeling.BertConfig(
    vocab_size=11,
    hidden_size=4,
    num_hidden_layers=2,
    num_attention_heads=2,
    intermediate_size=4,
    max_position_embeddings=5,
    type_vocab_size=2,
    initializer_range=0.5,
)
fed_words = tf.placeholder(tf.int32, words.shape[1:])
fed_targets = tf.placeholder(tf.float32, targets.shape[1:])
pooled = modeling.BertModel(config, is_training=False, input_ids=fed_words).get_pooled_output()
# The head is square, and stored as (out, in), as run_classifier.py stores it.
logits = tf.matmul(pooled, tf.get_variable("output_weights", (4, 4)), transpose_b=True) + tf.get_variable(
    "output_bias", (4,)
)
loss = tf.reduce_mean((logits - fed_targets) ** 2)
train = optimization.create_optimizer(loss, init_lr=0.01, num_train_steps=30, num_warmup_steps=12, use_tpu=False)

with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    losses = []
    for step in range(2 * STOP):
        if step == STOP:
            tf.train.Saver().save(session, str(FOLDER / "model.ckpt"), write_meta_graph=False, write_state=False)
        # BERT's graph lets the increment of global_step race with the rate, so the read of the count is fed.
        batch = {fed_words: words[step], fed_targets: targets[step], "global_step/read:0": step}
        losses.append(session.run(loss, batch))
        session.run(train, batch)
np.savez_compressed(str(FOLDER / "run"), words=words[STOP:], targets=targets[STOP:], losses=losses[STOP:])

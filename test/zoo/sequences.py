"""Attention and recurrence."""

from torch import nn

from test.zoo.build import N, Net, sequence


def wrap(core, call, batch_first):
    if batch_first:
        return Net(lambda m, x: call(m.core, x), core=core)
    return Net(lambda m, x: call(m.core, x.transpose(0, 1)).transpose(0, 1), core=core)


def mha(batch_first):
    return lambda: wrap(nn.MultiheadAttention(4, 2, batch_first=batch_first), lambda f, x: f(x, x, x)[0], batch_first)


def encoder(batch_first):
    return lambda: wrap(
        nn.TransformerEncoderLayer(4, 2, 6, 0.0, batch_first=batch_first), lambda f, x: f(x), batch_first
    )


def recurrent(kind, batch_first=True, **options):
    return lambda: wrap(kind(4, 3, batch_first=batch_first, **options), lambda f, x: f(x)[0], batch_first)


sequence("attn/mha_batch_first", mha(True))
sequence("attn/mha_seq_first", mha(False))
sequence("attn/mha_seq_first_T_eq_N", mha(False), length=N)
sequence("attn/encoder_batch_first", encoder(True))
sequence("attn/encoder_seq_first", encoder(False))
sequence("attn/encoder_seq_first_T_eq_N", encoder(False), length=N)
sequence("rnn/lstm_plain", recurrent(nn.LSTM))
sequence("rnn/rnn_relu", recurrent(nn.RNN, nonlinearity="relu"))
sequence("rnn/rnn_2layer_bidirectional", recurrent(nn.RNN, num_layers=2, bidirectional=True))
sequence("rnn/gru_2layer_bidirectional_seq_first", recurrent(nn.GRU, False, num_layers=2, bidirectional=True))
sequence("rnn/lstm_2layer_bidirectional", recurrent(nn.LSTM, num_layers=2, bidirectional=True))
sequence("rnn/lstm_final_state", lambda: Net(lambda m, x: m.core(x)[1][0][-1], core=nn.LSTM(4, 3, batch_first=True)))

import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional as F

from nas_surrogate.features import extract_features
from nas_surrogate.features.record import Call, Convolution
from tests.torchscript import jit


def torchvision_model(name):
    options = {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
    with torch.device("meta"):
        return torchvision.models.get_model(name, **options)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("resnet18", (11689512, 1814073344, 3633114112, 68, 4)),
        ("resnet50", (25557032, 4089184256, 8200596480, 151, 4)),
        ("mobilenet_v2", (3504872, 300774272, 11111636160, 213, 5)),
        ("efficientnet_b0", (5288548, 385814752, 30677736000, 337, 6)),
        ("vit_b_16", (86567656, 17563828224, 345993216, 152, 5)),
        ("swin_t", (28288354, 4490566656, 68038656, 180, 5)),
    ],
)
def test_reference_table(name, expected):
    features = extract_features(torchvision_model(name), (3, 224, 224))
    lemur = [features.lemur[key] for key in ("nn_flops", "nn_total_layers", "nn_max_depth")]
    assert (features.params, features.macs, *lemur) == expected
    assert features.uncounted == ()


@pytest.mark.parametrize(
    "name",
    ["convnext_tiny", "densenet121", "googlenet", "shufflenet_v2_x0_5", "squeezenet1_1", "vgg11"],
)
def test_torchvision_agrees_with_its_published_figures(name):
    published = torchvision.models.get_model_weights(name).DEFAULT.meta["_ops"]
    features = extract_features(torchvision_model(name), (3, 224, 224))
    assert features.macs / 1e9 == pytest.approx(published, abs=6e-4)
    assert features.uncounted == ()


@pytest.mark.parametrize(("name", "depth"), [("resnet18", 18), ("resnet50", 50), ("vgg16", 16)])
def test_depth_is_the_number_in_the_name(name, depth):
    assert extract_features(torchvision_model(name), (3, 224, 224)).depth == depth


def test_depth_follows_writes_into_a_slice(module, run_on):
    def forward(self, x):
        out = torch.zeros(1, 8)
        out[:, :4] = self.a(self.a(x))
        out[:, 4:] = self.a(x)
        return self.b(out)

    model = module(forward, a=nn.Linear(4, 4), b=nn.Linear(8, 1))
    assert extract_features(run_on(model), (4,)).depth == 3


LSTM = 4 * 6 * (4 + 6)
LAYERS = {
    "conv1d": (nn.Conv1d(2, 4, 3), (2, 9), 4 * 7 * 2 * 3, "dense_conv"),
    "conv3d": (nn.Conv3d(2, 4, 3), (2, 4, 4, 4), 4 * 8 * 2 * 27, "dense_conv"),
    "same": (nn.Conv2d(2, 4, 3, padding="same"), (2, 5, 5), 4 * 25 * 2 * 9, "dense_conv"),
    "pointwise": (nn.Conv2d(2, 4, 1), (2, 5, 5), 4 * 25 * 2, "pointwise_conv"),
    "depthwise": (nn.Conv2d(2, 4, 3, groups=2), (2, 5, 5), 4 * 9 * 9, "depthwise_conv"),
    "grouped": (nn.Conv2d(4, 4, 3, groups=2), (4, 5, 5), 4 * 9 * 2 * 9, "grouped_conv"),
    "transposed": (nn.ConvTranspose2d(2, 4, 3, 2), (2, 5, 5), 2 * 25 * 4 * 9, "transposed_conv"),
    "transposed1d": (nn.ConvTranspose1d(4, 6, 3, groups=2), (4, 5), 20 * 3 * 3, "transposed_conv"),
    "tokens": (nn.Linear(4, 6), (5, 4), 5 * 4 * 6, "linear"),
    "rnn": (nn.RNN(4, 6, batch_first=True), (5, 4), 5 * LSTM // 4, "recurrent"),
    "gru": (nn.GRU(4, 6, batch_first=True), (5, 4), 5 * LSTM * 3 // 4, "recurrent"),
    "lstm": (nn.LSTM(4, 6), (5, 4), 5 * LSTM, "recurrent"),
    "stacked": (
        nn.LSTM(4, 6, 2, bidirectional=True, dropout=0.5),
        (5, 4),
        5 * 2 * (LSTM + 4 * 6 * (12 + 6)),
        "recurrent",
    ),
}


@pytest.mark.parametrize(("layer", "shape", "macs", "kind"), LAYERS.values(), ids=LAYERS)
def test_layer(run_on, layer, shape, macs, kind):
    features = extract_features(run_on(layer), shape)
    assert features.macs == features.work[kind].macs == macs
    assert features.depth == getattr(layer, "num_layers", 1)
    assert features.uncounted == ()


def test_recurrent_cell(run_on):
    assert extract_features(run_on(nn.LSTMCell(4, 6)), (4,)).macs == LSTM


def test_packed_sequences(module):
    def forward(self, x):
        return self.lstm(nn.utils.rnn.pack_padded_sequence(x, [3], batch_first=True))

    features = extract_features(module(forward, lstm=nn.LSTM(4, 6)), (5, 4))
    assert (features.macs, features.depth, features.uncounted) == (3 * LSTM, 1, ())


FUNCTIONS = {
    "conv2d": (F.conv2d, [(1, 3, 8, 8), (4, 3, 3, 3)], 3888),
    "attention": (F.scaled_dot_product_attention, [(1, 2, 8, 4)] * 3, 1024),
    "cross": (F.scaled_dot_product_attention, [(1, 3, 4), (1, 5, 4), (1, 5, 2)], 3 * 5 * (4 + 2)),
    "grouped_query": (
        lambda *qkv: F.scaled_dot_product_attention(*qkv, enable_gqa=True),
        [(1, 4, 8, 4), (1, 2, 8, 4), (1, 2, 8, 4)],
        2048,
    ),
    "einsum": (lambda a, b: torch.einsum("bij,bkj->bik", a, b), [(1, 3, 4), (1, 5, 4)], 60),
    "tensordot": (torch.tensordot, [(1, 3, 4), (3, 4, 5)], 60),
    "broadcast": (torch.matmul, [(1, 2, 3, 4), (4, 5)], 120),
    "vector": (torch.matmul, [(1, 3, 4), (4,)], 12),
    "baddbmm": (torch.baddbmm, [(1, 3, 5), (1, 3, 4), (1, 4, 5)], 60),
    "addbmm": (torch.addbmm, [(1, 5), (2, 1, 4), (2, 4, 5)], 40),
    "bilinear": (F.bilinear, [(1, 3), (1, 4), (5, 3, 4)], 60),
}


@pytest.mark.parametrize(("function", "shapes", "macs"), FUNCTIONS.values(), ids=FUNCTIONS)
def test_functional(module, run_on, function, shapes, macs):
    model = run_on(module(lambda _, *args: function(*args)))
    features = extract_features(model, args=[torch.ones(shape) for shape in shapes])
    assert (features.macs, features.flops, features.uncounted) == (macs, 2 * macs, ())


@pytest.mark.parametrize("training", [True, False])
def test_transformer_layer(run_on, training):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).train(training)
    features = extract_features(run_on(layer), (8, 16))
    assert (features.macs, features.depth, features.uncounted) == (18432, 4, ())
    assert features.lemur["nn_has_attention"] == 1


def test_a_shared_layer_is_stored_once_and_runs_twice():
    linear = nn.Linear(10, 10)
    features = extract_features(nn.Sequential(nn.Sequential(linear), nn.Sequential(linear)), (10,))
    assert (features.params, features.macs, features.layers) == (110, 200, 1)


def test_embedding_and_tied_weights(run_on):
    model = nn.Sequential(nn.Embedding(100, 8), nn.Linear(8, 100, bias=False))
    assert extract_features(run_on(model[0]), (5,)).params == 800
    model[1].weight = model[0].weight
    features = extract_features(run_on(model), (5,))
    assert (features.params, features.macs, features.depth) == (800, 5 * 800, 2)


def test_calls_describe_each_operator():
    model = nn.Sequential(nn.Conv2d(4, 6, (3, 1), 2, groups=2), nn.ReLU(True), nn.Flatten())
    geometry = Convolution(4, 6, kernel=(3, 1), stride=(2, 2), groups=2, output_area=12)
    assert extract_features(model, (4, 8, 8)).calls == (
        Call("grouped_conv", "conv2d", 72 * 2 * 3, 256, 72, 36 + 6, geometry),
        Call("activation", "relu", 0, 72, 72, 0),
    )


def test_products_are_told_apart_by_what_depends_on_the_input(module):
    model = module(lambda self, x: x @ (self.w @ self.w) @ x.mT, w=nn.Parameter(torch.ones(4, 4)))
    for batch in (1, 3):
        work = extract_features(model, args=(torch.ones(batch, 2, 4),)).work
        macs = {kind: work[kind].macs for kind in work}
        assert macs == {"constant": 64, "linear": 32, "movement": 0, "matmul": 16}


def test_operators_without_a_rule_are_listed(module):
    @torch.library.custom_op("features_test::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    features = extract_features(module(lambda _, x: torch.fft.rfft(twice(x))), (8,))
    assert features.uncounted == ("_fft_r2c", "features_test::twice")
    assert features.work["other"].n_calls == 2


def test_a_sparse_product_is_not_counted_as_dense(module):
    model = module(lambda self, x: torch.mm(self.a, x.T), a=torch.eye(4).to_sparse())
    features = extract_features(model, (4,))
    assert (features.macs, features.uncounted) == (0, ("mm",))


def test_residual_flag_ignores_the_name_of_the_root():
    block = type("SkipBlock", (nn.Sequential,), {})(nn.ReLU())
    models = [block, nn.Sequential(block), nn.Sequential(nn.Identity())]
    assert [extract_features(m, (2,)).lemur["nn_has_residual"] for m in models] == [0, 1, 1]


def test_transformer_with_a_padding_mask(run_on):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2)
    mask = {"src_key_padding_mask": torch.arange(8).expand(2, 8) > 5}
    features = extract_features(run_on(model), args=(torch.ones(2, 8, 16),), kwargs=mask)
    assert (features.macs, features.uncounted) == (2 * 18432, ())


def test_module_counts_follow_the_lemur_table():
    model = nn.Sequential(
        nn.Conv1d(2, 2, 1),
        nn.ConvTranspose1d(2, 2, 1),
        nn.InstanceNorm1d(2),
        nn.LSTM(4, 3, batch_first=True),
    )
    features = extract_features(model, (2, 4))
    assert (features.conv_count, features.norm_count) == (1, 1)
    assert features.activation_elements == 3 * 8 + (2 * 3 + 3 + 3)


@pytest.mark.parametrize(
    "wrap",
    [
        nn.utils.spectral_norm,
        nn.utils.parametrizations.spectral_norm,
        nn.utils.parametrizations.orthogonal,
    ],
)
def test_making_a_weight_is_not_work(wrap, run_on):
    features = extract_features(run_on(wrap(nn.Linear(64, 32))), (64,))
    assert (features.macs, features.uncounted) == (64 * 32, ())


def test_a_low_rank_update_counts_unless_it_is_merged_into_the_weight(module):
    parts = {"w": torch.ones(8, 8), "a": torch.ones(2, 8), "b": torch.ones(8, 2)}
    linear = nn.functional.linear
    merged = module(lambda m, x: linear(x, m.w + m.b @ m.a), **parts)
    apart = module(lambda m, x: linear(x, m.w) + linear(linear(x, m.a), m.b), **parts)
    assert [extract_features(m, (8,)).macs for m in (merged, apart)] == [64, 64 + 2 * 16]


@pytest.mark.parametrize(
    ("shape", "ends"), [((2, 16, 32), [4, 8]), ((16, 32), [8, 16])], ids=["rows", "inner"]
)
def test_grouped_products(module, shape, ends):
    model = module(
        lambda self, x: torch._grouped_mm(x[0], self.w, offs=self.ends),
        w=nn.Parameter(torch.ones(shape, dtype=torch.bfloat16)),
        ends=torch.tensor(ends, dtype=torch.int32),
    )
    features = extract_features(model, (8, 16))
    assert (features.macs, features.uncounted) == (8 * 16 * 32, ())


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention(module, run_on):
    from torch.nn.attention.flex_attention import flex_attention

    features = extract_features(run_on(module(lambda _, x: flex_attention(x, x, x))), (2, 8, 16))
    assert (features.macs, features.uncounted) == (2 * 2 * 8 * 8 * 16, ())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("build", "shape"),
    [(lambda: nn.Linear(100, 100), (100,)), (lambda: nn.LSTM(4, 8, 2), (5, 4))],
    ids=["linear", "lstm"],
)
def test_a_dynamically_quantised_model_keeps_its_parameters(build, shape):
    model = nn.Sequential(build())
    quantised = torch.ao.quantization.quantize_dynamic(model)
    assert not list(quantised.parameters())
    assert extract_features(quantised, shape).params == extract_features(model, shape).params


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("last", "n_twice"), [(nn.Linear, 0), (nn.LSTM, 2 * 4 * 8)])
def test_so_does_one_that_is_scripted_and_quantised_in_part(last, n_twice):
    """A packed recurrent layer holds its biases twice."""
    model = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), last(8, 8))
    quantised = torch.ao.quantization.quantize_dynamic(model)
    quantised.insert(1, quantised[1])
    traced = jit().trace(quantised, torch.ones(1, 5, 8))
    expected = extract_features(model, (5, 8)).params + n_twice
    assert extract_features(traced, (5, 8)).params == expected


@pytest.mark.filterwarnings("ignore")
def test_a_statically_quantised_model_keeps_its_parameters():
    tools = torch.ao.quantization
    model = nn.Sequential(tools.QuantStub(), nn.Conv2d(3, 4, 3), tools.DeQuantStub()).eval()
    model.qconfig = tools.default_qconfig
    assert extract_features(tools.convert(tools.prepare(model)), (3, 8, 8)).params == 4 * 27 + 4

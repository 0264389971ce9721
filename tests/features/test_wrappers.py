import pytest
import torch
import torchvision
from torch import distributed, nn

from nas_surrogate.features import extract_features
from tests.torchscript import jit

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")
SHAPE = (3, 8, 8)


def compiled_in_place(model):
    model.compile()
    return model


def compiled_forward(model):
    model.forward = torch.compile(model.forward)
    return model


WRAPPERS = {
    "data_parallel": nn.DataParallel,
    "averaged": torch.optim.swa_utils.AveragedModel,
    "compile": torch.compile,
    "compile_in_place": compiled_in_place,
    "compile_forward": compiled_forward,
    "both": lambda model: torch.compile(nn.DataParallel(model)),
    "child": lambda model: nn.Sequential(nn.DataParallel(model[0]), *model[1:]),
    "script": lambda model: jit().script(model),
    "script_child": lambda model: nn.Sequential(jit().script(model[0]), *model[1:]),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_wrapped_model_has_the_features_of_the_bare_one(cnn, wrap):
    bare = extract_features(cnn, SHAPE)
    assert extract_features(wrap(cnn), SHAPE) == bare


def test_distributed_data_parallel(cnn):
    # This backend opens no sockets.
    from torch.testing._internal.distributed.fake_pg import FakeStore

    distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(cnn)
        assert extract_features(wrapped, SHAPE) == extract_features(cnn, SHAPE)
    finally:
        distributed.destroy_process_group()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["FSDP", "fully_shard", "DTensor"])
def test_a_sharded_model_is_refused_by_name(cnn, name):
    fsdp = pytest.importorskip("torch.distributed.fsdp")
    from torch.distributed.tensor import distribute_module, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    try:
        mesh = init_device_mesh("cpu", (2,))
        if name == "FSDP":
            wrapped = fsdp.FullyShardedDataParallel(cnn, device_id=torch.device("cpu"))
            models = [wrapped, nn.Sequential(wrapped), wrapped.module]
        elif name == "fully_shard":
            fsdp.fully_shard(cnn[0], mesh=mesh)
            models = [cnn, cnn[0]]
        else:
            models = [distribute_module(cnn, mesh)]
        for model in models:
            with pytest.raises(ValueError, match=f"^The model is sharded by {name}, .* before it"):
                extract_features(model, SHAPE)
    finally:
        torch.distributed.destroy_process_group()


def test_a_parent_can_reach_through_a_wrapper(module):
    model = module(lambda self, x: self.a.module(x), a=nn.DataParallel(nn.Linear(4, 2)))
    assert extract_features(model, (4,)).macs == 8


def test_a_compiled_function_is_counted_and_still_compiles_afterwards(module):
    graphs = []

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    def square(x):
        return x @ x

    class Model(nn.Module):
        def forward(self, x):
            return square(x)

    assert extract_features(Model(), (4, 4)).macs == 64
    assert not graphs
    Model()(torch.ones(1, 4, 4))
    assert len(graphs) == 1


@pytest.mark.parametrize("how", ["script", "trace", "saved"])
def test_torchscript(how, tmp_path):
    model, shape = (
        torchvision.models.mobilenet_v2(width_mult=0.1, num_classes=2).eval(),
        (3, 32, 32),
    )
    if how == "trace":
        scripted = jit().trace(model, torch.ones(1, *shape), check_trace=False)
    else:
        scripted = jit().script(model)
    if how == "saved":
        scripted.train().save(tmp_path / "model.pt")
        scripted = torch.jit.load(tmp_path / "model.pt")
    assert extract_features(scripted, shape).columns() == extract_features(model, shape).columns()
    assert scripted.training == (how == "saved")


@pytest.mark.parametrize("how", ["fx", "export"])
def test_graph_modules_do_the_same_work(cnn, how):
    bare = extract_features(cnn.eval(), SHAPE)
    if how == "fx":
        graph = torch.fx.symbolic_trace(cnn)
    else:
        graph = torch.export.export(cnn, (torch.ones(1, *SHAPE),)).module()
    features = extract_features(graph, SHAPE)
    assert (features.params, features.depth, features.calls) == (bare.params, 3, bare.calls)


def test_reparametrised_weights():
    layers = nn.utils.parametrizations
    model = nn.Sequential(
        layers.weight_norm(nn.Linear(4, 6)), nn.utils.spectral_norm(nn.Linear(6, 2))
    )
    features = extract_features(model, (4,))
    assert (features.work["linear"].macs, features.depth, features.uncounted) == (36, 2, ())


def test_errors_come_through_torchscript(cnn):
    assert extract_features(jit().script(nn.Embedding(9, 4)), (5,)).params == 36
    with pytest.raises(ValueError, match=r"\(1, 8, 8\).*expected 3 channels"):
        extract_features(jit().script(cnn), (1, 8, 8))


def test_a_forward_that_must_be_compiled_whole(run_on):
    graphs = []

    class Model(nn.Linear):
        @torch.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
        def forward(self, x):
            return nn.functional.linear(x, self.weight)

    assert extract_features(run_on(Model(8, 4)), (8,)).macs == 32
    assert not graphs
    Model(8, 4)(torch.ones(1, 8))
    assert len(graphs) == 1


def test_frozen_weights_are_still_parameters():
    frozen = torch.jit.freeze(jit().script(nn.Linear(10, 10, bias=False).eval()))
    assert extract_features(frozen, (10,)).params == 100

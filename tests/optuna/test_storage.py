"""State lives in the storage: resuming, threads, processes and the stored format."""

import copy
import getpass
import glob
import json
import math
import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import optuna
import pytest
from optuna.storages.journal import JournalFileBackend
from optuna.trial import TrialState

from nas_surrogate import Features, SizeConstraint
from nas_surrogate.optuna import SurrogatePruner, explain, gate
from tests.studies import EPOCHS, follow, formula, is_rejected, new_study, objective, rising

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

FIXTURE = Path(__file__).parents[1] / "fixtures" / "study-v1.journal"


def open_storage(where):
    return where if "://" in where else optuna.storages.JournalStorage(JournalFileBackend(where))


def load(where, seed=0):
    return optuna.load_study(
        study_name=None,
        storage=open_storage(where),
        sampler=optuna.samplers.RandomSampler(seed),
        pruner=SurrogatePruner(max_steps=EPOCHS),
    )


@pytest.fixture
def sqlite(tmp_path):
    return f"sqlite:///{tmp_path / 'study.db'}"


@pytest.fixture
def journal(tmp_path):
    return str(tmp_path / "study.journal")


@pytest.fixture
def postgres():
    """A real server of its own, which listens on a Unix socket in a temporary folder."""
    folders = [*glob.glob("/usr/lib/postgresql/*/bin"), os.environ["PATH"]]
    if (pg_ctl := shutil.which("pg_ctl", path=os.pathsep.join(folders))) is None:
        assert not os.environ.get("CI"), "CI must install PostgreSQL."
        pytest.skip("PostgreSQL is not installed.")
    user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def control(*words):
            command = [pg_ctl, "-D", f"{folder}/data", *words]
            subprocess.run(command, check=True, user=user, cwd=folder, stdout=subprocess.DEVNULL)

        control("init", "-o", "--auth=trust --no-sync")
        control("start", "-l", f"{folder}/log", "-o", f"-F -k {folder} -c listen_addresses=")
        try:
            yield f"postgresql+psycopg2://{user or getpass.getuser()}@/postgres?host={folder}"
        finally:
            control("stop", "-m", "immediate")


def late_lr(trial):
    trial.suggest_categorical("z_first", ["a", "b"])
    x = trial.suggest_float("x", 0, 1)
    gate(trial, Features(params=int(1000 + 9000 * x), macs=5000))
    return follow(trial, rising(x + trial.suggest_float("lr", 1e-3, 0.1, log=True)))


@pytest.mark.parametrize("kind", ["sqlite", "journal"])
def test_a_reloaded_study_decides_as_an_unbroken_one(kind, request):
    where = request.getfixturevalue(kind)
    unbroken = new_study()
    unbroken.optimize(late_lr, n_trials=32)
    study = new_study(storage=open_storage(where))
    for n_trials in (20, 1, 11):
        study.optimize(late_lr, n_trials=n_trials)
        sampler, study = study.sampler, load(where)
        study.sampler = sampler
    assert explain(study)["reason"].tolist() == explain(unbroken)["reason"].tolist()
    assert {"rejected", "stopped", "passed"} <= set(explain(study)["decision"])


@pytest.fixture
def grpc(tmp_path):
    pytest.importorskip("grpc")
    from optuna.storages._grpc.server import make_server

    # The two parts of the address make up the name of a Unix socket.
    address = {"host": f"unix:{tmp_path}/socket", "port": 0}
    server = make_server(optuna.storages.InMemoryStorage(), **address)
    server.start()
    with closing(optuna.storages.GrpcStorageProxy(**address)) as proxy:
        yield proxy
    server.stop(None).wait()


@pytest.fixture
def reversing():
    """Stands in for gRPC, whose order is a matter of chance, with one that is always wrong."""

    class Reversing(optuna.storages.InMemoryStorage):
        def get_all_trials(self, *args, **options):
            trials = [copy.copy(trial) for trial in super().get_all_trials(*args, **options)]
            for trial in trials:
                trial.params = dict(reversed(trial.params.items()))
            return trials

    return Reversing()


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
@pytest.mark.parametrize("kind", ["grpc", "reversing"])
def test_a_storage_that_loses_the_order_of_parameters_changes_no_decision(kind, request):
    plain, other = new_study(), new_study(storage=request.getfixturevalue(kind))
    for study in (plain, other, plain, other):
        study.pruner = SurrogatePruner(max_steps=EPOCHS)  # It must read the first half back.
        study.optimize(late_lr, n_trials=16)
    assert explain(other)["reason"].tolist() == explain(plain)["reason"].tolist()


def test_a_long_study_decides_alike_when_reloaded_between_refits():
    unbroken, broken = new_study(), new_study()
    unbroken.optimize(objective, n_trials=130)
    for n_trials in (100, *[1] * 30):
        broken.pruner = SurrogatePruner(max_steps=EPOCHS)
        broken.optimize(objective, n_trials=n_trials)
    assert explain(broken)["reason"].tolist() == explain(unbroken)["reason"].tolist()


@pytest.mark.parametrize("kind", ["sqlite", "journal"])
def test_numpy_scalars_are_stored_as_plain_values(kind, request):
    def with_numpy(trial):
        x = np.float32(trial.suggest_float("x", 0, 1))
        limit = SizeConstraint(max_params=np.int64(900), max_macs=np.float32(1e6))
        gate(trial, Features(params=np.int64(1000 * x), macs=np.int32(7)), constraints=[limit])
        return follow(trial, np.float32(rising(x)))

    where = request.getfixturevalue(kind)
    options = {"max_steps": np.int64(EPOCHS), "max_reject_rate": np.float32(0.5)}
    new_study(storage=open_storage(where), **options).optimize(with_numpy, n_trials=12)
    for trial in load(where).trials:
        assert {type(value) for value in trial.user_attrs.values()} <= {int, float, str}
        assert "np." not in trial.user_attrs["ns_decision"]
        record = json.loads(trial.user_attrs["ns_record"])
        assert record["true_macs"] == 7
        assert {type(value) for value in record.values()} <= {int, float, str}


def test_threads_share_one_study_and_keep_the_cap():
    study = new_study(surrogate=formula("x"))
    study.sampler.reseed_rng = lambda: None  # With threads, Optuna would throw the seed away.
    study.optimize(objective, n_trials=200, n_jobs=4)
    assert 100 < sum(map(is_rejected, study.trials)) <= 0.7 * 200
    assert study.best_params["x"] > 0.9
    assert not explain(study)["reason"].str.contains("could not decide").any()


def work(where, seed, n_trials, barrier, dies):
    def tagged(trial):
        trial.set_user_attr("worker", seed)
        if dies and trial.number >= 8:
            gate(trial, Features(params=1, macs=1), force=True)
            trial.report(0.25, 0)
            trial.should_prune()
            os.kill(os.getpid(), signal.SIGKILL)
        return objective(trial)

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = load(where, seed)
    barrier.wait()
    study.optimize(tagged, n_trials=n_trials)


@pytest.mark.parametrize("kind", ["journal", "postgres"])
def test_workers_learn_from_each_other_and_survive_a_killed_one(kind, request):
    where = request.getfixturevalue(kind)
    new_study(storage=open_storage(where))
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(3, timeout=120)
    workers = [
        context.Process(target=work, args=(where, seed, 25, barrier, seed == 0))
        for seed in range(3)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(180)
    assert [worker.exitcode for worker in workers] == [-signal.SIGKILL, 0, 0]

    study = load(where, seed=3)
    [killed] = study.get_trials(states=[TrialState.RUNNING])
    assert killed.intermediate_values == {0: 0.25}
    assert [[t.user_attrs["worker"] for t in study.trials].count(n) for n in (1, 2)] == [25, 25]
    table = explain(study)
    assert "kept" not in set(table["decision"])
    assert not table["reason"].str.contains("could not decide").any()
    # Whoever gated last had learned from more trials than it had trained itself.
    last = table[table["reason"].str.contains("trained trial")].iloc[-1]
    worker = study.trials[last["number"]].user_attrs["worker"]
    n_own = sum(t.user_attrs["worker"] == worker and t.last_step is not None for t in study.trials)
    assert int(re.search(r"(\d+) trained trial", last["reason"])[1]) > n_own

    # A newcomer knows the best result, whoever found it.
    newcomer = study.ask()
    newcomer.report(-1.0, 0)
    assert newcomer.should_prune()
    assert f"ending above {study.best_value:.4g}" in newcomer.user_attrs["ns_decision"]


def test_a_study_of_format_version_1_opens_whole(tmp_path):
    study = load(str(shutil.copy(FIXTURE, tmp_path)))
    table = explain(study)
    assert {"passed", "rejected", "stopped", "infeasible"} <= set(table["decision"])
    for trial, row in zip(study.trials, table.to_dict("records"), strict=True):
        record = json.loads(trial.user_attrs["ns_record"])
        assert (row["params"], row["macs"]) == (record["nn_total_params"], record["true_macs"])
        assert row["prediction"] == pytest.approx(record.get("forecast", np.nan), nan_ok=True)
        assert f"{row['decision']}: {row['reason']}" == trial.user_attrs["ns_decision"]
    study.optimize(objective, n_trials=5)
    assert not explain(study)["reason"].str.contains("could not decide").any()


def test_a_record_from_a_later_release_is_refused_by_name():
    study = new_study()
    study.ask().set_user_attr("ns_record", '{"version": 2}')
    with pytest.raises(ValueError, match="format version 2; upgrade"):
        explain(study)


def test_a_reason_saved_from_prune_reaches_the_database(sqlite):
    study = new_study(storage=sqlite)
    study.optimize(lambda trial: follow(trial, rising(math.nan if trial.number else 0.5)), 2)
    assert load(sqlite).trials[1].user_attrs["ns_decision"].startswith("stopped: at epoch 2")

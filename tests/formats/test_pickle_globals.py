"""The report on what a pickle names, and the warning. Each pickle here is inert bytes, which nothing ever loads."""

import io
import json
import tarfile
import zipfile
from contextlib import suppress

import pytest

import ckptool
from ckptool.tables.known_globals import COMPUTED_NAME
from ckptool.tables.pickle_globals import report_pickle_globals
from tests.support.cases import CASES, Case
from tests.support.jobs import command
from tests.support.pickles import Call, Named, save, tensor, write_archive
from tests.support.terminal import on_terminal

SYSTEM = b"cposix\nsystem\n"
GETATTR = b"c__builtin__\ngetattr\n"


def list_warnings(caplog):
    return [record.getMessage() for record in caplog.records if "dangerous pickle" in record.getMessage()]


def save_dangerous(path):
    return save(path, {"w": tensor([[1, 2]]), "x": Call("posix.system", "true")})


@pytest.mark.parametrize(
    "name",
    """os.system posix.execv nt.system os.path.exists subprocess.run commands.getoutput pty.spawn builtins.eval
    builtins.exec builtins.getattr builtins.open builtins.__import__ builtins.execfile importlib.import_module
    runpy._run_code socket.create_connection shutil.copy pickle.loads _pickle.loads cPickle.loads torch.load
    torch.serialization.load torch.storage._load_from_bytes torch.hub.download_url_to_file _io.FileIO
    operator.attrgetter _operator.methodcaller types.FunctionType urllib.request.urlopen pathlib.Path.touch
    numpy.load numpy.ndarray.tofile torch.fx.graph_module.reduce_graph_module dill._dill._create_function
    logging.os.remove random._os.kill torch.serialization.pickle.loads argparse._sys.modules mylib.system
    torch.nn.Module.forward.__globals__ collections.OrderedDict.__class__.__base__""".split(),  # noqa: SIM905
)
def test_a_dangerous_name(name):
    report = report_pickle_globals([name, "torch.Size"])
    assert (report.dangerous, report.weights_only) == ([name], False)


def test_the_names_of_ordinary_checkpoints_are_not_dangerous():
    names = """argparse.Namespace pathlib.PosixPath pathlib._local.PosixPath functools.partial types.SimpleNamespace
    _io.BytesIO builtins.slice builtins.long builtins.type copyreg._reconstructor typing.Any collections.defaultdict
    numpy.random._pickle.__randomstate_ctor numpy._core.multiarray.scalar logging.getLogger datetime.timedelta
    transformers.training_args.TrainingArguments accelerate.state.PartialState omegaconf.dictconfig.DictConfig
    lightning.fabric.utilities.data.AttributeDict fairseq.logging.meters.AverageMeter __main__.Net __torch__.Net
    fairseq.data.dictionary.Dictionary ultralytics.nn.tasks.DetectionModel scipy.signal._ltisys.lti
    deepspeed.runtime.fp16.loss_scaler.LossScaler transformers_modules.my-model.code.Net os.stat_result"""
    assert report_pickle_globals(names.split()).dangerous == []


@pytest.mark.parametrize("case", [case for case in CASES if case.format in ("torch", "dcp")], ids=repr)
def test_no_file_of_a_real_writer_is_warned_of(case, caplog):
    report = ckptool.info(case.path).pickle
    assert report is None or report.dangerous == []
    assert list_warnings(caplog) == []


def test_a_checkpoint_without_a_pickle_has_no_report():
    assert ckptool.info(Case("safetensors-dtypes").path).pickle is None


@pytest.mark.parametrize(
    ("name", "accepted"),
    [("quantized", True), ("big-endian", True), ("sharded", True)]
    + [(name, False) for name in ("training", "module", "numpy", "script", "views")],
)
def test_weights_only_is_what_torch_does(name, accepted):
    assert ckptool.info(Case(f"torch-{name}").path).pickle.weights_only is accepted


def test_torch_refuses_protocol_4_whatever_it_names(tmp_path):
    for protocol, accepted in ((2, True), (4, False)):
        path = save(tmp_path / f"{protocol}.pt", {"w": tensor([1])}, protocol)
        assert ckptool.info(path).pickle.weights_only is accepted


@pytest.mark.parametrize(
    ("pickled", "name"),
    [
        (b"(Vtrue\nios\nsystem\n.", "os.system"),
        (b"(cos\nsystem\nVtrue\no.", "os.system"),
        (b"Vlogging\nVos.system\n\x93.", "logging.os.system"),
        (b"c__builtin__\neval\n.", "builtins.eval"),
        (b"\x82\x07.", "copyreg.extension_7"),
        (b"S'o\\x73'\nS'kill'\n\x93.", "os.kill"),
        (b"S'\\q\\u'\n0S'o\\163'\nS'kill'\n\x93.", "os.kill"),
        (b"c_codecs\nencode\n(Vbf\nVrot13\ntRVkill\n\x93.", COMPUTED_NAME),
        pytest.param(SYSTEM + b"0N.", "posix.system", id="dropped"),
        pytest.param(SYSTEM + b"\xff", "posix.system", id="then no opcode"),
        pytest.param(SYSTEM + b"(", "posix.system", id="then cut"),
    ],
)
def test_every_spelling_gets_one_warning(tmp_path, caplog, pickled, name):
    with suppress(ckptool.CorruptError):
        ckptool.open(write_archive(tmp_path / "model.pt", pickled))
    [warning] = list_warnings(caplog)
    assert f"it names {name}," in warning


@pytest.mark.parametrize(
    "pickled",
    [
        pytest.param(GETATTR + b".", id="passed on"),
        pytest.param(GETATTR + b"(ctorch\nserialization\nVos\ntR.", id="a dangerous attribute"),
        pytest.param(GETATTR + b"(clab\nNet\nV__init__\ntR.", id="a special attribute"),
        pytest.param(GETATTR + b"(clab\nNet\n)\x81Vsave\ntR)R.", id="a method that is called"),
        pytest.param(GETATTR + b"q\0(clab\nNet\nVforward\ntRh\0\x86.", id="used again from the memo"),
        pytest.param(GETATTR + b"2(clab\nNet\nVforward\ntR\x86.", id="duplicated"),
        pytest.param(GETATTR + b"(" + GETATTR + b"(clab\ntorch\nVjit\ntRVload\ntR.", id="a chain"),
    ],
)
def test_getattr_is_dangerous_beyond_its_ordinary_use(tmp_path, pickled):
    assert ckptool.info(write_archive(tmp_path / "model.pt", pickled)).pickle.dangerous == ["builtins.getattr"]


def test_ordinary_lookups_are_listed_but_not_dangerous(tmp_path):
    assert "builtins.getattr" in ckptool.info(Case("torch-methods").path).pickle.globals
    for kind, dangerous in (("set", []), ("CodeType", ["dill._dill._load_type"])):
        path = save(tmp_path / f"{kind}.pt", Call("dill._dill._load_type", kind))
        assert ckptool.info(path).pickle.dangerous == dangerous


def test_a_cached_checkpoint_is_warned_of_again(tmp_path, caplog):
    path = save_dangerous(tmp_path / "model.pt")
    assert ckptool.open(path) is ckptool.open(path)
    assert len(list_warnings(caplog)) == 2


def test_a_shard_that_fails_to_open_is_still_reported(tmp_path, caplog):
    save(tmp_path / "m-00001-of-00002.bin", {"w": tensor([1])})
    write_archive(tmp_path / "m-00002-of-00002.bin", SYSTEM + b"\xff")
    assert ckptool.info(tmp_path).pickle.dangerous == ["posix.system"]
    assert len(list_warnings(caplog)) == 1


@pytest.mark.parametrize("member", ["archive/constants.pkl", "other/data.pkl", "archive/DATA.PKL"])
def test_no_member_hides_a_pickle(tmp_path, member):
    with zipfile.ZipFile(save(tmp_path / "model.pt", {"w": tensor([1])}), "a") as archive:
        archive.writestr(member, SYSTEM + b".")
    assert ckptool.info(tmp_path / "model.pt").pickle.dangerous == ["posix.system"]


def test_files_that_are_refused_but_that_torch_would_run_are_warned_of(tmp_path, caplog):
    pickled = SYSTEM + b"."  # This is protocol 0.
    (tmp_path / "bare.pt").write_bytes(pickled)
    with tarfile.open(tmp_path / "tar.pt", "w") as archive:
        member = tarfile.TarInfo("pickle")
        member.size = len(pickled)
        archive.addfile(member, io.BytesIO(pickled))
    for name in ("bare.pt", "tar.pt"):
        with pytest.raises(ckptool.UnsupportedError):
            ckptool.open(tmp_path / name)
    assert len(list_warnings(caplog)) == 2


def test_the_metadata_and_the_items_of_dcp_are_reported(tmp_path, caplog):
    folder = Case("dcp-grid").copy_to(tmp_path).folder / "step-100"
    metadata = folder / ".metadata"
    metadata.write_bytes(metadata.read_bytes()[:-1] + SYSTEM + b"0.")
    for file in folder.glob("*.distcp"):  # The item `betas` is two floats, of which the first becomes a global.
        file.write_bytes(file.read_bytes().replace(b"G?\xec\xcc\xcc\xcc\xcc\xcc\xcd", b"cos\nkill\n"))
    assert ckptool.info(folder).pickle.dangerous == ["os.kill", "posix.system"]
    assert len(list_warnings(caplog)) == 2


@pytest.mark.parametrize("words", ["ls", "info", "read w", "scan", "verify", "diff m.pt", "show w", "export out"])
def test_every_command_warns_once(tmp_path, words):
    save_dangerous(tmp_path / "m.pt")
    name, *arguments = words.split()
    assert command(name, "m.pt", *arguments, cwd=tmp_path).stderr.count(b"it names posix.system") == 1


def test_info_shows_every_global(tmp_path):
    names = [f"some.package.Class{number}" for number in range(80)]
    path = save(tmp_path / "m.pt", {"classes": [[Named(name) for name in [*names, "posix.system"]]]})
    lines = [line.strip() for line in on_terminal("info", path).splitlines()]
    assert {*names, "posix.system  (dangerous)"} <= set(lines)
    expected = {"globals": sorted([*names, "posix.system"]), "weights_only": False, "dangerous": ["posix.system"]}
    assert json.loads(command("info", path, "--json").stdout)["pickle"] == expected

"""`pytest.marks`, in conditions and interpolations."""

import pytest
from project import Project

import matrixrun
from matrixrun.core.errors import ConfigError
from matrixrun.core.when import matches
from matrixrun.runner.planning import plan_request
from matrixrun.runner.request import RunRequest
from matrixrun.storage.history.fingerprints import Fingerprints

# vLLM's tests get their marks in these ways: directly, from a decorator of their own, and on a parameter.
TESTS = """
    import functools, pytest

    pytestmark = pytest.mark.core_model

    def multi_gpu_test(*, num_gpus):
        def decorate(test):
            wrapped = functools.wraps(test)(lambda: test())
            enough = pytest.mark.skipif(False, reason="needs ${more} GPUs")
            return pytest.mark.distributed(num_gpus=num_gpus)(enough(wrapped))
        return decorate

    def test_plain(): pass

    @multi_gpu_test(num_gpus=2)
    def test_decorated(): pass

    @pytest.mark.parametrize("tp", [1, pytest.param(4, marks=pytest.mark.distributed(num_gpus=4))])
    def test_sizes(tp): pass

    @pytest.mark.distributed(num_gpus=2)
    class TestGroup:
        def test_inherits(self): pass

        @pytest.mark.distributed(num_gpus=3)
        def test_own(self): pass

    @pytest.mark.slow
    @pytest.mark.limit(90, cleanup=object())
    def test_slow(): pass
"""
GPUS = "resources.gpus: '${oc.select:pytest.marks.distributed.num_gpus,1}'"


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    project.write("test_models.py", TESTS)
    return project


def load(project, suite, *overrides, **options):
    project.write("suites/s.yaml", suite)
    cells = matrixrun.load("suite=s", "driver=pytest", *overrides, cwd=project.path, **options).cells
    return {cell.config["pytest"]["test"].partition("::")[2]: cell.config for cell in cells}


def plan(project, suite):
    project.write("suites/s.yaml", suite)
    return plan_request(RunRequest(overrides=["suite=s", "driver=pytest"], cwd=project.path))


def test_resources_come_from_the_closest_mark(project):
    configs = load(project, f"set: {{{GPUS}}}")
    assert {name: config["resources"]["gpus"] for name, config in configs.items()} == {
        "test_plain": 1,
        "test_decorated": 2,
        "test_sizes[1]": 1,
        "test_sizes[4]": 4,
        "TestGroup::test_inherits": 2,
        "TestGroup::test_own": 3,
        "test_slow": 1,
    }
    assert configs["test_sizes[1]"]["pytest"]["marks"] == {
        "core_model": {"args": []},
        "parametrize": {"args": ["tp"]},
    }
    assert configs["test_decorated"]["pytest"]["marks"]["skipif"] == {
        "args": [False],
        "reason": "needs ${more} GPUs",
    }


def test_a_file_needs_what_its_largest_test_needs(project):
    (config,) = load(project, f"set: {{{GPUS}}}", "pytest.per=file").values()
    assert config["resources"]["gpus"] == 4
    assert {"slow", "core_model"} & config["pytest"]["marks"].keys() == {"core_model"}


def test_a_named_test_has_its_marks(project):
    (config,) = load(project, f"set: {{{GPUS}}}", "pytest.test='test_models.py::test_sizes[4]'").values()
    assert config["resources"]["gpus"] == 4


def test_conditions_and_interpolations_without_a_default(project):
    suite = """
        set: {env.RANKS: "${pytest.marks.distributed.num_gpus}"}
        exclude: [{pytest.marks.distributed: false}, {pytest.marks.distributed.num_gpus: 3}]
        adjust: [{when: {pytest.marks.distributed.num_gpus: ">2"}, set: {timeout.total: 1h}}]
    """
    configs = load(project, suite)
    assert {
        name: (config["env"]["RANKS"], config["timeout"]["total"]) for name, config in configs.items()
    } == {
        "test_decorated": ("2", 1800),
        "test_sizes[4]": ("4", 3600),
        "TestGroup::test_inherits": ("2", 1800),
    }


def test_rules_and_filters_see_a_positional_argument(project):
    suite = """
        known_issues:
          long: {issue: "a/b#1", reason: Too long., action: skip, when: {pytest.marks.limit.args.0: ">60"}}
    """
    assert list(plan(project, suite).skips) == ["s:pytest.test=test_models.py::test_slow"]
    assert list(load(project, suite, only="pytest.marks.slow=true")) == ["test_slow"]


@pytest.mark.parametrize(
    ("expected", "matches_marked"),
    [(True, True), ("*", True), ("!=null", True), (False, False), (None, False), ("!=true", False)],
)
def test_a_condition_on_a_mark_itself_tests_whether_the_test_has_it(expected, matches_marked):
    when = [{"pytest.marks.slow": expected}]
    assert matches(when, lambda key: {"args": []}) is matches_marked
    assert matches(when, lambda key: None) is not matches_marked


def test_marks_change_no_id_and_no_history_key(project):
    def identities():
        return [(cell.id, Fingerprints().compute(cell)) for cell in plan(project, "description: d").cells]

    before = identities()
    project.write("test_models.py", TESTS.replace("core_model", "cpu_model").replace("=3", "=8"))
    assert identities() == before


def test_marks_cannot_be_set(project):
    with pytest.raises(ConfigError, match=r"(?s)s\.yaml:1.*pytest\.marks\.slow.*from the tests"):
        load(project, "set: {pytest.marks.slow: true}")

"""Resolving requirements with uv against a real index, and installing the result as an agent does."""

import hashlib
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from uv import find_uv_bin

from fnplane.bundling.requirements import Requirements, resolve
from fnplane.client import Invalid
from fnplane_contracts.bundles import LOCK_FILE, IndexLogin, sha256_of
from tests.support.servers.package_index import PackageIndex, source_tree, wheel

PYTHON = f"3.{sys.version_info.minor}"
TOKEN = "s3cr3t/p@ss:w#rd%41+?&"
X86, ARM = "py3-none-manylinux_2_34_x86_64", "py3-none-manylinux_2_34_aarch64"


class Folder:
    """A folder to deploy. Resolving it must never change it."""

    def __init__(self, path):
        self.path = path

    def write(self, files, under="."):
        for name, content in files.items():
            (self.path / under / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / under / name).write_bytes(content if isinstance(content, bytes) else content.encode())

    def contents(self):
        return {path: path.is_file() and path.read_bytes() for path in self.path.rglob("*")}

    def resolve(self, files=None, python=PYTHON, previous=None, secrets=None, **options):
        self.write({"requirements.txt": files} if isinstance(files, str | bytes) else files or {})
        before = self.contents()
        try:
            requirements = Requirements.find(self.path, None)
            return resolve(requirements, python, previous=previous, secrets=secrets or {}, **options)
        finally:
            assert self.contents() == before

    def refusal(self, files=None, **options):
        with pytest.raises(Invalid) as raised:
            self.resolve(files, **options)
        return str(raised.value)

    def uv_lock(self):
        subprocess.run([find_uv_bin(), "lock", "--quiet", "--python", sys.executable], cwd=self.path, check=True)

    def install(self, pins, secrets=None):
        """Move the folder, install the pins with no configuration but a netrc file, and return what was installed."""
        home = self.path.with_name("host")
        home.mkdir()
        app = Path(shutil.move(self.path, home / "app"))
        (app / LOCK_FILE).write_bytes(pins.lock)
        netrc = "".join(
            f'machine {it.host} login "{it.username}" password "{it.password}"\n' for it in pins.environment.logins
        )
        for name, value in (secrets or {}).items():
            netrc = netrc.replace(f"${{{name}}}", value)
        (home / ".netrc").write_text(netrc)
        command = [find_uv_bin(), "pip", "sync", LOCK_FILE, "--no-config", "-p", sys.executable, "--target", "../site"]
        subprocess.run(command, cwd=app, env={"HOME": str(home), "PATH": os.environ["PATH"]}, check=True)
        assert not list(home.glob("site/*.pth"))
        return {path.name.removesuffix(".dist-info") for path in home.glob("site/*.dist-info")}


@pytest.fixture
def index():
    with PackageIndex() as index:
        index.add_wheel("alpha", "1.0", requires=["beta"])
        index.add_wheel("beta", "1.0")
        index.add_wheel("gamma", "1.0")
        yield index


@pytest.fixture
def private():
    with PackageIndex(login=("ci", TOKEN)) as index:
        index.add_wheel("inhouse", "1.0")
        yield index


@pytest.fixture
def folder(tmp_path, index, monkeypatch):
    for name in [it for it in os.environ if it.startswith(("UV_", "XDG_", "NETRC"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("UV_DEFAULT_INDEX", index.url)
    (tmp_path / "home").mkdir()
    (tmp_path / "my app").mkdir()
    return Folder(tmp_path / "my app")


def project(*dependencies, more=""):
    return {"pyproject.toml": f'[project]\nname = "app"\nversion = "1"\ndependencies = {list(dependencies)}\n{more}'}


def pinned(pins):
    return {f"{it['name']}-{it.get('version')}" for it in tomllib.loads(pins.lock.decode())["packages"]}


def test_pins_requirements_and_their_dependencies(folder):
    calls = []
    pins = folder.resolve("alpha", on_resolving=lambda: calls.append("resolving"))
    assert (calls, pins.package_count, pins.local_paths) == (["resolving"], 2, [])
    environment = pins.environment
    assert (environment.python, environment.lock) == (PYTHON, sha256_of(pins.lock))
    assert (environment.has_local_packages, environment.logins) == (False, [])
    assert folder.install(pins) == {"alpha-1.0", "beta-1.0"}


def test_reuses_pins_however_the_file_is_saved(folder, index):
    first = folder.resolve("alpha>=1\ngamma\n")
    index.asked.clear()
    folder.write({"more.txt": "gamma", "pyproject.toml": "[tool.ruff]\nline-length = 99"})
    variants = ["\ufeffalpha>=1 \r\ngamma\r\n", "# é\ngamma  # why\n\nAlpha \\\n >= 1", "alpha>=1\n-r more.txt"]
    for text in variants:
        assert folder.resolve(text, previous=first, on_resolving=pytest.fail) is first
    assert not index.asked
    assert folder.resolve() == first


def test_adding_a_package_moves_no_other_until_an_upgrade(folder, index):
    first = folder.resolve("alpha")
    index.add_wheel("beta", "2.0")
    assert pinned(folder.resolve("alpha\ngamma", previous=first)) == {"alpha-1.0", "beta-1.0", "gamma-1.0"}
    assert "beta-2.0" in pinned(folder.resolve())


def test_resolves_again_after_a_constraint_or_the_python_changes(folder, index):
    index.add_wheel("beta", "2.0", requires_python=">=3.11")
    first = folder.resolve({"requirements.txt": "alpha\n-c deps/pins.txt", "deps/pins.txt": "gamma==1.0"})
    assert pinned(first) == {"alpha-1.0", "beta-2.0"}
    assert "beta-1.0" in pinned(folder.resolve(python="3.10", previous=first))
    assert "beta-1.0" in pinned(folder.resolve({"deps/pins.txt": "beta<2"}, previous=first))


def test_resolves_only_for_linux(folder, index):
    for tag in (X86, ARM, "py3-none-win_amd64", "cp39-cp39-manylinux_2_17_x86_64"):
        index.add_wheel("native", "1.0", tag=tag, requires=["missing; sys_platform == 'win32'"])
    index.add_wheel("native", "2.0", tag="py3-none-macosx_11_0_arm64")
    pins = folder.resolve("native\nabsent; sys_platform == 'darwin'\ngamma; platform_machine == 'aarch64'", "3.14")
    gamma, native = tomllib.loads(pins.lock.decode())["packages"]
    assert sorted(it["url"].rpartition("native-1.0-")[2] for it in native["wheels"]) == [f"{ARM}.whl", f"{X86}.whl"]
    assert "aarch64" in gamma["marker"]
    assert "marker" not in native


@pytest.mark.parametrize("tag", [X86, ARM])
def test_pins_a_package_that_is_built_for_one_machine(folder, index, tag):
    index.add_wheel("native", "1.0", tag=tag)
    pins = folder.resolve("native")
    assert pinned(pins) == {"native-1.0"}
    (environment,) = tomllib.loads(pins.lock.decode())["environments"]
    assert environment == f"platform_machine == '{tag.partition('34_')[2]}'"


def test_both_machines_get_the_newest_version_or_none(folder, index):
    index.add_sdist("native", "0.1")
    for version, tag in [("1.0", X86), ("1.0", ARM), ("2.0", X86)]:
        index.add_wheel("native", version, tag=tag)
    pins = folder.resolve("native")
    assert (pinned(pins), b"aarch64" in pins.lock) == ({"native-2.0"}, False)
    index.add_sdist("native", "2.0")
    pins = folder.resolve("native")
    assert (pinned(pins), b"aarch64" in pins.lock) == ({"native-2.0"}, True)


def test_an_unknown_python_is_not_given_old_source_distributions(folder, index):
    index.add_sdist("native", "0.1")
    for minor in (10, 11, 12):
        index.add_wheel("native", "1.0", tag=f"cp3{minor}-cp3{minor}-manylinux_2_28_x86_64")
    pins = folder.resolve("native\nbeta; python_version < '3.13'\nbeta>=1; python_version >= '3.13'", python=None)
    assert pinned(pins) == {"native-1.0", "beta-1.0"}
    assert tomllib.loads(pins.lock.decode())["requires-python"] == ">=3.10.0, <3.13"
    assert not index.downloads("native-0.1")


def test_requirements_for_other_systems_install_nothing(folder):
    assert folder.install(folder.resolve("absent; sys_platform == 'win32'")) == set()


def test_an_unknown_python_gets_the_lowest_bound_that_resolves(folder, index):
    index.add_wheel("beta", "2.0", requires_python=">=3.11")
    assert folder.resolve("beta==2.0", python=None).environment.python == ">=3.11"
    pins = folder.resolve("beta", python=None)
    assert (pins.environment.python, pinned(pins), pins.package_count) == (">=3.10", {"beta-1.0", "beta-2.0"}, 1)
    assert folder.install(pins) == {"beta-2.0"}


def test_a_failure_has_the_resolvers_message_and_the_files_name(folder, index, monkeypatch):
    monkeypatch.setenv("COLUMNS", "30")
    message = folder.refusal("alpha\nbeta==7")
    assert "requirements.txt" in message
    assert "no version of beta==7" in message
    index.add_wheel("windows", tag="py3-none-win_amd64")
    assert "sys_platform != 'linux'" in folder.refusal("windows")
    message = folder.refusal({"requirements.txt": "-r base.txt", "base.txt": "# One.\n\nalpha=1"})
    assert "base.txt" in message
    assert "alpha=1" in message
    assert "fnplane-" not in message


def test_honours_pips_options(folder, index):
    index.add_wheel("gamma", "2.0rc1")
    index.add_sdist("beta", "1.0")
    pins = folder.resolve("--pre\n--no-binary beta\n--prefer-binary\n--trusted-host 127.0.0.1\nbeta\ngamma")
    assert pinned(pins) == {"beta-1.0", "gamma-2.0rc1"}
    assert b"beta-1.0-py3" not in pins.lock


def test_checks_the_hashes_in_the_file(folder, index):
    digest = hashlib.sha256(index.files["gamma-1.0-py3-none-any.whl"]).hexdigest()
    assert pinned(folder.resolve(f"gamma==1.0 \\\n    --hash=sha256:{digest}")) == {"gamma-1.0"}
    assert "listed hashes" in folder.refusal(f"gamma==1.0 --hash=sha256:{'0' * 64}")


@pytest.mark.parametrize(
    ("line", "version"),
    [("Native==1.0", "1.0.0"), ("native[a]==2.5 ; os_name == 'posix'", "2.5+cu121"), ("native @ URL", "1.0")],
)
def test_checks_the_hashes_however_the_version_is_written(folder, index, line, version):
    line = line.replace("URL", index.add_wheel("native", version))
    digest = hashlib.sha256(wheel("native", version)[1]).hexdigest()
    assert pinned(folder.resolve(f"{line} --hash=sha256:{digest}")) == {f"native-{version}"}
    assert "listed hashes" in folder.refusal(f"{line} --hash=sha256:{'0' * 64}")


def test_a_public_package_does_not_replace_one_on_an_extra_index(folder, index):
    index.add_wheel("gamma", "99.0")
    with PackageIndex() as extra:
        extra.add_wheel("gamma", "2.0")
        assert pinned(folder.resolve(f"--extra-index-url {extra.url}\ngamma")) == {"gamma-2.0"}
        assert pinned(folder.resolve(f"--extra-index-url {extra.url}/whl/cu124\ngamma")) == {"gamma-2.0"}
        assert "uv.toml" in folder.refusal(f"--extra-index-url {extra.url}\ngamma>2")
        assert pinned(folder.resolve({"uv.toml": 'index-strategy = "unsafe-best-match"'})) == {"gamma-99.0"}


def test_pytorchs_index_does_not_hide_newer_packages(folder, index):
    with PackageIndex() as pytorch:
        pytorch.add_wheel("torch", "2.0+cpu", requires=["beta"])
        pytorch.add_wheel("beta", "0.1")
        text = f"--extra-index-url {pytorch.url}/pytorch/whl/cpu\ntorch==2.0+cpu"
        assert pinned(folder.resolve(text)) == {"torch-2.0+cpu", "beta-1.0"}
        # Another index may have private packages, so they keep their protection.
        Folder(Path.home()).write({".config/uv/uv.toml": f'[[index]]\nurl = "{pytorch.url}"'})
        assert "beta-0.1" in pinned(folder.resolve())


@pytest.mark.parametrize("name", [".config/uv/uv.toml", "named.toml"])
def test_uses_the_users_mirror_unless_the_file_names_an_index(folder, index, monkeypatch, name):
    monkeypatch.delenv("UV_DEFAULT_INDEX")
    monkeypatch.setenv("UV_CONFIG_FILE", str(Path.home() / name) if name == "named.toml" else "")
    Folder(Path.home()).write({name: f'index-url = "{index.url}"'})
    assert pinned(folder.resolve("gamma\nabsent; os_name == 'nt' and sys_platform == 'win32'")) == {"gamma-1.0"}
    with PackageIndex() as other:
        other.add_wheel("gamma", "0.5")
        assert pinned(folder.resolve(f"-i {other.url}\ngamma")) == {"gamma-0.5"}


def test_installs_local_packages_from_the_folder(folder):
    folder.write(dict([wheel("direct"), wheel("linked")]), under="wheels")
    folder.write(source_tree("lib", requires=["gamma"]), under="lib")
    folder.write(source_tree("app"))
    pins = folder.resolve("-e .\n./lib\nwheels/direct-1.0-py3-none-any.whl\n--find-links=./wheels\nlinked")
    assert pins.local_paths == [".", "lib", "wheels/direct-1.0-py3-none-any.whl", "wheels/linked-1.0-py3-none-any.whl"]
    assert pins.environment.has_local_packages
    elsewhere = Folder(shutil.copytree(folder.path, folder.path.parent / "other" / "checkout"))
    assert elsewhere.resolve() == pins
    assert folder.install(pins) == {"app-1.0", "lib-1.0", "gamma-1.0", "direct-1.0", "linked-1.0"}


def test_resolves_again_after_a_local_packages_metadata_changes(folder):
    folder.write(source_tree("lib"), under="lib")
    folder.write(dict([wheel("linked")]), under="wheels")
    first = folder.resolve("./lib\n-f wheels\nlinked")
    assert folder.resolve({"lib/code.py": "x = 1"}, previous=first) is first
    folder.write(source_tree("lib", requires=["gamma"]), under="lib")
    second = folder.resolve(previous=first)
    assert "gamma-1.0" in pinned(second)
    folder.write(dict([wheel("linked", requires=["beta"])]), under="wheels")
    assert "beta-1.0" in pinned(folder.resolve(previous=second))


@pytest.mark.parametrize(
    "line", ["-e ../shared", "lib @ file:///croot/shared/work", "-f ../shared\nalpha", "./link", "../shared[fast]"]
)
def test_refuses_a_path_outside_the_folder(folder, line):
    folder.write(source_tree("lib"), under="../shared")
    (folder.path / "link").symlink_to("../shared")
    message = folder.refusal(line)
    assert all(part in message for part in ("requirements.txt, line 1", "shared", "outside"))


def test_refuses_a_wheel_from_the_users_own_links(folder, monkeypatch):
    folder.write(dict([wheel("mine")]), under="../wheelhouse")
    monkeypatch.setenv("UV_FIND_LINKS", str(folder.path.parent / "wheelhouse"))
    assert "wheelhouse/mine-1.0-py3-none-any.whl, which is outside" in folder.refusal("mine")


def test_a_project_gives_its_dependencies_sources_and_constraints(folder, index):
    index.add_wheel("beta", "2.0")
    folder.write(source_tree("lib"), under="lib")
    with PackageIndex() as team:
        team.add_wheel("gamma", "0.5")
        more = f"""
            [dependency-groups]
            dev = ["tool"]
            [tool.uv]
            constraint-dependencies = ["beta<2"]
            index = [{{ name = "team", url = "{team.url}", explicit = true }}]
            [tool.uv.sources]
            lib = {{ path = "lib", editable = true }}
            gamma = {{ index = "team" }}
            tool = {{ path = "../tool" }}
        """
        pins = folder.resolve(project("alpha", "gamma", "lib", more=more))
        assert folder.resolve(project("lib", "alpha", "gamma", more=more + "[tool.ruff]"), previous=pins) is pins
        assert folder.install(pins) == {"alpha-1.0", "beta-1.0", "gamma-0.5", "lib-1.0"}


def test_refuses_a_python_that_the_project_does_not_allow(folder):
    assert "requires Python >=3.13" in folder.refusal(project("alpha", more='requires-python=">=3.13"'), python="3.12")
    assert folder.resolve(python=None).environment.python == ">=3.13"


def test_dynamic_dependencies_come_from_the_build_backend(folder):
    backend = """if True:
        import pathlib
        def prepare_metadata_for_build_wheel(directory, config_settings=None):
            pathlib.Path("app.egg-info").mkdir(exist_ok=True)
            (info := pathlib.Path(directory, "app-1.dist-info")).mkdir()
            required = pathlib.Path("deps.in").read_text()
            metadata = f"Metadata-Version: 2.2\\nName: app\\nVersion: 1\\nRequires-Dist: {required}"
            (info / "METADATA").write_text(metadata)
            return info.name
        prepare_metadata_for_build_editable = prepare_metadata_for_build_wheel
    """
    pyproject = """
        build-system = { requires = [], build-backend = "backend", backend-path = ["."] }
        project = { name = "app", version = "1", dynamic = ["dependencies"] }
        tool.setuptools.dynamic.dependencies.file = ["deps.in"]
    """
    first = folder.resolve({"pyproject.toml": pyproject, "backend.py": backend, "deps.in": "beta"})
    assert pinned(first) == {"beta-1.0"}
    assert pinned(folder.resolve({"deps.in": "gamma"}, previous=first)) == {"gamma-1.0"}


def test_a_uv_lock_gives_the_pins(folder, index):
    index.add_wheel("windows", "1.0")
    folder.write(source_tree("lib"), under="lib")
    more = 'requires-python = ">=3.11"\n[dependency-groups]\ndev = ["gamma"]\n[tool.uv.sources]\nlib.path = "lib"'
    folder.write(project("alpha", "lib>=1", "windows; sys_platform == 'win32'", more=more))
    folder.uv_lock()
    index.add_wheel("beta", "2.0")
    pins = folder.resolve()
    assert pins.package_count == 3
    assert folder.install(pins) == {"alpha-1.0", "beta-1.0", "lib-1.0"}


def test_a_uv_lock_needs_no_matching_uv(folder):
    folder.write(project("alpha"))
    folder.uv_lock()
    more = '[tool.uv]\nrequired-version = "==0.5.0"'
    assert pinned(folder.resolve(project("alpha", more=more))) == {"alpha-1.0", "beta-1.0"}
    assert "out of date" in folder.refusal(project("alpha", "gamma", more=more))


def test_a_workspace_member_deploys_after_the_suggested_export(folder, index):
    member = Folder(folder.path / "api")
    with PackageIndex() as team:
        team.add_wheel("gamma", "0.5")
        workspace = f'[tool.uv]\nworkspace.members = ["api"]\nindex = [{{ url = "{team.url}" }}]'
        folder.write({"pyproject.toml": workspace})
        member.write(project("gamma", "beta"))
        folder.uv_lock()
        index.add_wheel("beta", "2.0")
        _, *arguments = member.refusal().split("`")[1].split()
        subprocess.run([find_uv_bin(), *arguments, "--python", sys.executable], cwd=member.path, check=True)
        assert pinned(member.resolve()) == {"gamma-0.5", "beta-1.0"}


@pytest.mark.parametrize("is_locked", [False, True])
def test_a_packaged_project_is_installed(folder, is_locked):
    folder.write(source_tree("app", requires=["gamma"]))
    if is_locked:
        folder.uv_lock()
    flat = folder.resolve()
    assert not flat.environment.has_local_packages
    pins = folder.resolve({"src/app/__init__.py": ""}, previous=flat)
    assert (pins.local_paths, pins.environment.has_local_packages, pins.notes) == (["."], True, [])
    assert folder.install(pins) == {"app-1.0", "gamma-1.0"}


def test_a_packaged_project_needs_no_dependencies(folder):
    folder.write(source_tree("app") | {"src/app/__init__.py": ""})
    folder.write({"pyproject.toml": (folder.path / "pyproject.toml").read_text().replace("dependencies = []", "")})
    pins = folder.resolve()
    folder.uv_lock()
    assert folder.resolve().lock == pins.lock
    assert folder.install(pins) == {"app-1.0"}


def test_notes_a_packaged_project_that_the_requirements_file_does_not_install(folder):
    folder.write(source_tree("app") | {"src/app/__init__.py": ""})
    assert "does not install" in folder.resolve("gamma").notes[0]
    assert folder.resolve("gamma\n.").notes == []


@pytest.mark.parametrize("form", ["requirements", "project", "lock"])
def test_torch_can_be_left_to_the_image(folder, index, form):
    index.add_wheel("torch", requires=["gamma"])
    index.add_wheel("trainer", requires=["torch"])
    exclude = 'exclude-dependencies = ["torch"]'
    folder.write({"requirements.txt": "trainer"} if form == "requirements" else project("trainer"))
    if form == "lock":
        folder.uv_lock()
    first = folder.resolve()
    assert first.notes == []
    assert exclude in folder.resolve(previous=first, has_custom_image=True, on_resolving=pytest.fail).notes[0]
    folder.write({"uv.toml": exclude})
    if form == "lock":
        assert "uv.lock pins it" in folder.refusal(previous=first)
    if form != "requirements":
        (folder.path / "uv.toml").unlink()
        folder.write(project("trainer", more=f"[tool.uv]\n{exclude}"))
    if form == "lock":
        folder.uv_lock()
    pins = folder.resolve(previous=first, has_custom_image=True)
    assert (pins.notes, folder.install(pins)) == ([], {"trainer-1.0"})


def test_only_a_torch_that_is_not_asked_for_gets_a_note(folder, index):
    index.add_wheel("torch")
    index.add_wheel("trainer", requires=["torch"])
    assert "exclude-dependencies" in folder.resolve("trainer", python=None).notes[0]
    assert folder.resolve("trainer\nTorch>=1", python=None).notes == []


@pytest.mark.parametrize(
    "setting",
    [
        "no-build-isolation = true",
        'pip.no-build-isolation-package = ["Native"]',
        'config-settings.arch = "90"',
        'config-settings-package.native.arch = "90"',
        'extra-build-dependencies.native = ["beta"]',
        'extra-build-variables.native.ARCH = "90"',
    ],
)
def test_refuses_build_settings_for_a_package_without_a_wheel(folder, index, setting):
    index.add_sdist("native")
    message = folder.refusal({"requirements.txt": "native", "uv.toml": setting})
    assert f"without `{setting.removeprefix('pip.').split()[0].split('.')[0]}`" in message
    assert pinned(folder.resolve(f"gamma\nnative @ {index.add_wheel('native')}")) == {"gamma-1.0", "native-1.0"}


def test_build_settings_for_another_package_are_accepted(folder, index):
    index.add_sdist("native")
    files = {"requirements.txt": "native", "uv.toml": 'extra-build-dependencies.other = ["native"]'}
    assert pinned(folder.resolve(files)) == {"native-1.0"}


def test_a_uv_lock_that_is_out_of_date_is_refused(folder):
    folder.write(project("alpha", more='requires-python = ">=3.11"'))
    folder.uv_lock()
    constrained = 'requires-python = ">=3.11"\n[tool.uv]\nconstraint-dependencies = ["beta<2"]'
    assert "uv.lock is out of date" in folder.refusal(project("alpha", more=constrained))


def test_a_uv_lock_needs_no_matching_python_on_this_machine(folder):
    folder.write(project("alpha", more='requires-python = ">=3.11"'))
    folder.uv_lock()
    folder.write({it.name: it.read_text().replace(">=3.11", ">=3.20") for it in folder.path.iterdir()})
    assert pinned(folder.resolve(python="3.20")) == {"alpha-1.0", "beta-1.0"}
    for changed in (["alpha>1"], ["alpha", "gamma"]):
        assert "out of date" in folder.refusal(project(*changed, more='requires-python = ">=3.20"'), python="3.20")


@pytest.mark.parametrize(
    ("userinfo", "login"),
    [("ci:${TOKEN}", ("ci", TOKEN)), ("${TOKEN}", ("t0k/en+@", "")), ("${NAME}:${TOKEN}", ("a@b.c", TOKEN))],
)
@pytest.mark.parametrize("form", ["index", "extra index", "url", "project url"])
def test_a_private_package_installs_with_the_secret(folder, private, userinfo, login, form):
    private.login = login
    secrets = {"NAME": login[0], "TOKEN": login[1] or login[0]}
    direct = f"inhouse @ http://{userinfo}@{private.host}/files/inhouse-1.0-py3-none-any.whl"
    files = {
        "index": f"--index-url {private.url_with(userinfo)}\ninhouse",
        "extra index": f"--extra-index-url {private.url_with(userinfo)}\ninhouse",
        "url": direct,
        "project url": project(direct),
    }
    pins = folder.resolve(files[form], secrets=secrets)
    username, _, password = userinfo.partition(":")
    assert pins.environment.logins == [IndexLogin(host="127.0.0.1", username=username, password=password)]
    assert b"@" not in pins.lock
    assert folder.resolve(previous=pins, secrets=dict.fromkeys(secrets, "rotated")) is pins
    assert folder.install(pins, secrets) == {"inhouse-1.0"}


@pytest.mark.parametrize("is_locked", [False, True])
def test_a_named_index_takes_its_login_from_the_secrets(folder, private, monkeypatch, is_locked):
    secrets = {"UV_INDEX_OUR_TEAM_USERNAME": "ci", "UV_INDEX_OUR_TEAM_PASSWORD": TOKEN}
    folder.write(project("inhouse", more=f'[[tool.uv.index]]\nname = "our-team"\nurl = "{private.url}"'))
    for name, value in secrets.items():
        monkeypatch.setenv(name, value)
    if is_locked:
        folder.uv_lock()
    assert "without a credential" in folder.refusal()
    for name in secrets:
        monkeypatch.delenv(name)
    assert folder.install(folder.resolve(secrets=secrets), secrets) == {"inhouse-1.0"}


def test_refuses_a_resolution_that_needs_the_users_own_login(folder, private, monkeypatch):
    private.login = "me", "mine"
    monkeypatch.setenv("UV_DEFAULT_INDEX", private.url_with("me:mine"))
    assert "401 when asked for inhouse without a credential" in folder.refusal("inhouse")
    Folder(Path.home()).write({".netrc": "machine 127.0.0.1 login me password mine"})
    assert "401 when asked for inhouse without a credential" in folder.refusal(f"-i {private.url}\ninhouse")


@pytest.mark.parametrize("text", ["-i http://${TOKEN}@HOST/simple\ninhouse", "x @ http://ci:${TOKEN}@HOST/x-1.tar.gz"])
def test_a_wrong_secret_is_not_in_the_message(folder, private, text):
    message = folder.refusal(text.replace("HOST", private.host), secrets={"TOKEN": "hunter2/@"})
    assert "401" in message
    assert "hunter2" not in message


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("-i http://ci:hunter2@127.0.0.1/simple\nalpha", "Write `http://user:${TOKEN}@127.0.0.1`"),
        ("-i http://ci:hunter2/+#@127.0.0.1:8/simple\nalpha", "Write `http://user:${TOKEN}@127.0.0.1`"),
        ("x @ git+http://hunter2@127.0.0.1/x.git", "the file is uploaded"),
        (project("x @ http://ci:hunter2@127.0.0.1/x.zip"), "the file is uploaded"),
        (project("x", more='[tool.uv.sources]\nx.git = "http://ci:hunter2@127.0.0.1/x"'), "the file is uploaded"),
        (project("x", more='[[tool.uv.index]]\nname="a"\nurl="http://b:hunter2@127.0.0.1"'), "UV_INDEX_A_PASSWORD"),
        ("-i http://ci:${OTHER}@127.0.0.1/simple\nalpha", "Add OTHER to `secrets`"),
        ("-i http://127.0.0.1/${TOKEN}/simple\nalpha", "outside a URL's user name and password"),
        ("-i ${TOKEN}\nalpha", "outside a URL's user name and password"),
        ("-i http://a:${TOKEN}@127.0.0.1/a\n-f http://b:${TOKEN}@127.0.0.1/b\nalpha", "second login for 127.0.0.1"),
    ],
)
def test_refuses_a_credential_that_cannot_be_kept_secret(folder, files, expected):
    message = folder.refusal(files, secrets={"TOKEN": "hunter2"})
    assert expected in message
    assert "hunter2" not in message


def test_a_private_git_dependency_is_pinned_to_a_commit(folder, private):
    def git(*arguments):
        command = ["git", "-c", "user.name=A", "-c", "user.email=a@example.com", *arguments]
        return subprocess.run(command, cwd=repository.path, check=True, capture_output=True).stdout

    repository = Folder(folder.path.with_name("repository"))
    repository.write(source_tree("lib"))
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Start"], ["update-server-info"]):
        git(*arguments)
    private.add_repository("lib.git", repository.path / ".git")
    secrets = {"TOKEN": TOKEN}
    pins = folder.resolve(f"-e git+http://ci:${{TOKEN}}@{private.host}/files/lib.git#egg=lib", secrets=secrets)
    assert git("rev-parse", "HEAD").strip() in pins.lock
    assert b"@" not in pins.lock
    assert "cannot reach" in folder.refusal(f"lib @ git+{repository.path.as_uri()}")
    assert folder.install(pins, secrets) == {"lib-1.0"}

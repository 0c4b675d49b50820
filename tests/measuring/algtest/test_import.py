"""`profiles import`, on the output of an invented chip in each of tpm2-algtest's three forms."""

import statistics
import zipfile

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fixtures.cli import cli
from swtpm_timing import profiles
from swtpm_timing.errors import InputError
from swtpm_timing.measuring import algtest
from swtpm_timing.measuring.algtest.importing import imported
from swtpm_timing.measuring.workloads import Test
from swtpm_timing.tpm.capabilities import Chip

CHIP = Chip("2.0", "NTC", "NPCT00x", "7.20.1.300")
SIGN = Test("TPM2_Sign", "key=RSA-2048;scheme=RSASSA;bytes=32")
DATA = {"data length (bytes)": "256"}
AES_192 = {"algorithm": "0x0006", "key length": "192", "mode": "0x0043"}

# The name of the detail file, the labelled parameters, and the times in ms.
TESTS = [
    ("Create:ECC_0x0003", {"key parameters": "ECC 0x0003"}, [150, 152, 154]),
    ("Create:HMAC", {"key parameters": "HMAC"}, [40, 41, 42]),
    ("Create:RSA_2048", {"key parameters": "RSA 2048"}, [2000, 5000, 11000]),
    (
        "EncryptDecrypt:0x0006_192_0x0043_encrypt",
        {**AES_192, "encrypt/decrypt?": "encrypt", **DATA},
        [9, 9, 9],
    ),
    ("GetRandom", {"data length (bytes)": "32"}, [3, 3.5, 4]),
    ("HMAC", {"hash algorithm": "SHA-256", **DATA}, []),
    ("Hash:0x000b", {"hash algorithm": "0x000b", **DATA}, [5, 6, 7]),
    ("Sign:ECC_0x0003_0x001a", {"key parameters": "ECC 0x0003", "scheme": "0x001a"}, [20, 21, 22]),
    (
        "Sign:RSA_2048_0x0014",
        {"key parameters": "RSA 2048", "scheme": "0x0014"},
        [200, 201, 202, 203, 205.25, 212.25],
    ),
]
HEADER = {"Manufacturer": "NTC", "Vendor string": "NPCT00x", "Firmware version": "7.20.1.300"}
PROPERTIES = {
    "MANUFACTURER": "0x4E544300",
    "VENDOR_STRING_1": "0x4E504354",
    "VENDOR_STRING_2": "0x30307800",
    "FIRMWARE_VERSION_1": "0x70014",
    "FIRMWARE_VERSION_2": "0x1012C",
}


def groups(tests):
    """Yield each test's command, unless it is that of the test before, and its three parts."""
    previous = None
    for name, parameters, times in tests:
        command, failed = name.partition(":")[0], 0 if times else 4
        figures = [statistics.fmean(times), min(times), max(times)] if times else [0, 0, 0]
        labels = "avg op", "min op", "max op"
        stats = {label: f"{ms:.2f}" for label, ms in zip(labels, figures, strict=True)}
        info = {"total iterations": len(times) + failed, "successful": len(times)}
        info |= {"failed": failed, "error": "0143" if failed else "None"}
        yield None if command == previous else f"TPM2_{command}", parameters, stats, info
        previous = command


def as_csv(tests=TESTS):
    def cells(pairs):
        return ";".join(f"{label}:;{value}" for label, value in pairs.items())

    lines = ["Tested and provided by;", *(f"{k}; {v}" for k, v in HEADER.items()), ""]
    for command, parameters, stats, info in groups(tests):
        lines += [command, ""] if command else []
        lines += [cells({label.capitalize(): value for label, value in parameters.items()})]
        lines += [f"operation stats (ms/op):;{cells(stats)}", f"operation info:;{cells(info)}", ""]
    return "\n".join(lines)


def as_yaml():
    def indented(pairs, depth):
        return "".join(f"{' ' * depth}{label}: {value}\n" for label, value in pairs.items())

    text = "".join(f'{label}: "{value}"\n' for label, value in HEADER.items())
    for command, parameters, stats, info in groups(TESTS):
        text += f"\n{command}:\n" if command else ""
        text += f"-{indented(parameters, 2)[1:]}  operation stats (ms/op):\n{indented(stats, 4)}"
        text += f"  operation info:\n{indented(info, 4)}"
    return text


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def write_details(folder, old=False, colon=":"):
    """An old version has no extra column, and another tpm2_getcap."""
    for name, _, times in TESTS:
        extra = "0.060000000," if "0x001a" in name else "0.000000000,"
        rows = [f"{ms / 1000:.9f},{'' if old else extra}0000" for ms in times]
        rows += [f"0.000500000,{'' if old else extra}0143"]
        header = "duration, return_code" if old else "duration,duration_extra,return_code"
        write(folder / f"Perf_{name.replace(':', colon)}.csv", "\n".join([header, *rows, ""]))
    line = "TPM_PT_{}:\n  as UINT32:   {}\n" if old else "TPM2_PT_{}:\n  raw: {}\n"
    text = "".join(line.format(*pair) for pair in PROPERTIES.items())
    write(folder / f"{'Quicktest' if old else 'Capability'}_properties-fixed.txt", text)
    return folder


def means(run):
    return {test: round(result.mean_ms, 2) for test, result in run.results.items()}


@pytest.fixture
def clean(tmp_path):
    return algtest.read(write(tmp_path / "clean" / "run.csv", as_csv()))


FORMS = {
    "csv": lambda folder: write(folder / "run.csv", as_csv()),
    "yaml": lambda folder: write(folder / "performance.yaml", as_yaml()),
    "folder of yaml": lambda folder: write(folder / "performance.yaml", as_yaml()).parent,
    "folder of csv": lambda folder: write(folder / "performance/run.csv", as_csv()).parents[1],
    "detail": lambda folder: write_details(folder / "detail"),
    "old detail": lambda folder: write_details(folder / "detail", old=True),
    "detail unzipped on Windows": lambda folder: write_details(folder / "detail", colon="_"),
    "folder of detail": lambda folder: write_details(folder / "detail").parent,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_times_and_chip(form, tmp_path, clean):
    run = algtest.read(FORMS[form](tmp_path))
    assert run.chip == CHIP
    assert means(run)[SIGN] == 203.92
    assert means(run).items() >= means(clean).items()
    assert len(clean.results) == len(TESTS) - 1
    assert run.failed == [Test("TPM2_HMAC", "hash=SHA256;bytes=256")]


def test_the_profile_states_what_was_measured(tmp_path):
    output = tmp_path / "mine.toml"
    result = cli("profiles", "import", write_details(tmp_path / "detail"), "-o", output)
    profile = profiles.load(output)
    assert (profile.vendor, profile.model, profile.firmware) == ("Nuvoton", "NPCT00x", "7.20.1.300")
    signature = profile.commands["TPM2_Sign", "rsa2048:rsassa"].cost
    assert (signature.time_ms, signature.basis) == (203.92, "measured")
    assert signature.quantiles_ms[100] == pytest.approx(212.25, abs=0.1)
    assert profile.commands["TPM2_Commit", "p256"].cost.time_ms == 60
    assert ("TPM2_HMAC", "") not in profile.commands
    assert "Left out 1 that never succeeded" in result.stdout
    assert not result.stderr


def test_a_run_of_keys_alone_borrows_the_rest_and_says_so(tmp_path):
    run = algtest.read(write(tmp_path / "run.csv", as_csv([TESTS[0], TESTS[2]])))
    with pytest.warns(UserWarning, match="is taken from nuvoton-"):
        profile = imported(run, "mine").profile
    assert profile.commands["TPM2_Create", "p256"].cost.basis == "measured"
    assert profile.commands["TPM2_Sign", "rsa2048:rsassa"].cost.basis == "assumed"
    assert profile.costs["command"].basis == "assumed"


def test_an_unknown_test_and_a_slow_run_are_warned_of(tmp_path):
    tests = [*TESTS, ("Sign:", {"key parameters": "MLDSA 65", "scheme": "0x00a1"}, [1])]
    tests[4] = (*TESTS[4][:2], [30])
    with pytest.warns(UserWarning) as caught:
        imported(algtest.read(write(tmp_path / "run.csv", as_csv(tests))), "mine")
    assert "MLDSA" in str(caught[0].message)
    assert "inflated" in str(caught[1].message)


def each_line(change):
    return lambda text: "\n".join(map(change, text.split("\n")))


RESAVED = {
    "Windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "commas": lambda text: text.replace(";", ","),
    "tabs": lambda text: text.replace(";", "\t"),
    "decimal commas": lambda text: text.replace("203.92", "203,92"),
    "padded rows": each_line(lambda line: line + ";" * (10 - line.count(";"))),
    "quoted": each_line(lambda line: ";".join(f'"{cell}"' for cell in line.split(";"))),
    "title": lambda text: "My laptop\n\n" + text,
    "padded vendor": lambda text: text.replace("7.20.1.300", "7.20.1.300\0"),
    "capitals": str.upper,
    "no last line end": str.rstrip,
}


@pytest.mark.parametrize("how", RESAVED)
def test_a_csv_that_was_saved_again(how, tmp_path, clean):
    run = algtest.read(write(tmp_path / "run.csv", RESAVED[how](as_csv())))
    assert (run.results, run.chip.firmware) == (clean.results, CHIP.firmware)


def test_a_detail_file_that_was_saved_again(tmp_path):
    text = "\ufeffMy laptop\r\n\r\nReturn code;Duration\r\n0;0,2\r\n;\r\n143;0,9\r\n0;3,0E-01\r\n"
    write(tmp_path / "Perf_Sign:RSA_2048_0x0014.csv", text)
    assert algtest.read(tmp_path).results[SIGN].samples_ms == [200, 300]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("name,age\nAda,36\n", "no timings of tpm2-algtest"),
        (as_csv()[: as_csv().index("203.92") + 2], "line [0-9]+: .*cut off"),
        (as_csv()[: as_csv().index("Key parameters:;ECC 0x0003;")], "cut off"),
        (as_yaml()[: as_yaml().index("203.92") + 2], "line [0-9]+: .*cut off"),
        (as_csv() + as_csv(), "given twice"),
        (as_yaml() + as_yaml(), "given twice"),
        (as_csv().replace("6000.00", "6,000"), "may be thousands"),
        (as_csv().replace("6000.00", "6.000,00"), "plain number"),
        (as_csv().replace("203.92", "20392"), "cannot be the times"),
        (as_yaml().replace("203.92", ".nan"), "plain number"),
        (as_yaml().replace("203.92", "-203.92"), "plain number"),
        ("operation stats: " + "[" * 5000, "more than 8 levels"),
        (as_csv([TESTS[5]]), "no known test succeeded"),
    ],
    ids=lambda value: value if len(value) < 30 else "text",
)
def test_a_bad_summary_is_refused(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        algtest.read(write(tmp_path / "run", text))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("name,age\n", "one column `duration`"),
        ("duration,return_code\n0.2,0000\n0.2", "line 3: .*cut off"),
        ("duration,return_code\n0.2,0000\n0.001,00", "cut off"),
        ("duration,return_code\n0,2,0000\n", "does not fit the columns"),
        ("duration,return_code\n0.00,0000\n", "is 0"),
        ("duration,return_code\n214271428,0000\n", "more than an hour"),
    ],
)
def test_a_bad_detail_file_is_refused(text, message, tmp_path):
    write(tmp_path / "Perf_GetRandom.csv", text)
    with pytest.raises(InputError, match=message):
        algtest.read(tmp_path)


@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.sampled_from([as_csv(), as_yaml()]), st.floats(0, 1))
def test_a_summary_cut_anywhere_is_refused_or_right_as_far_as_it_goes(tmp_path, clean, text, share):
    try:
        run = algtest.read(write(tmp_path / "cut", text[: round(share * len(text))]))
    except InputError:
        return
    assert run.results.items() <= clean.results.items()


def test_folders_and_archives_that_are_no_run(tmp_path):
    with pytest.raises(InputError, match="not the folder of one"):
        algtest.read(tmp_path)
    with pytest.raises(InputError, match="No such file"):
        algtest.read(tmp_path / "missing")
    with zipfile.ZipFile(tmp_path / "out.zip", "w") as archive:
        archive.writestr("performance.yaml", as_yaml())
    with pytest.raises(InputError, match="unzip"):
        algtest.read(tmp_path / "out.zip")


def test_an_existing_file_is_replaced_only_when_asked_and_only_by_a_profile(tmp_path):
    source, output = write(tmp_path / "run.csv", as_csv()), write(tmp_path / "mine.toml", "old")
    assert "--force" in cli("profiles", "import", source, "-o", output, status=2).stderr
    cli("profiles", "import", write(tmp_path / "empty", ""), "-o", output, "--force", status=2)
    cli("profiles", "import", source, "-o", source, "--force", status=2)
    assert (source.read_text(), output.read_text()) == (as_csv(), "old")
    cli("profiles", "import", source, "-o", output, "--force")
    assert profiles.load(output).firmware == CHIP.firmware


@pytest.mark.parametrize("tail", ["a: " + "[" * 20, "a: &a []\nTPM2_Other: *a"])
def test_yaml_that_could_take_minutes_is_refused(tmp_path, tail):
    with pytest.raises(InputError, match="has an alias, or more than 8 levels"):
        algtest.read(write(tmp_path / "performance.yaml", as_yaml() + tail))

import pytest

from ledgerserve.bench.traces import TraceRequest, read_trace
from ledgerserve.protocol.errors import ConfigError

MOONCAKE = (
    '{"timestamp": 2500, "input_length": 1025, "output_length": 7, "hash_ids": [0, 1, 2]}\n'
    '{"timestamp": 1000, "input_length": 512, "output_length": 3, "hash_ids": [0], "note": "x"}\n'
)
HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
AZURE = HEADER + "2024-02-29 23:59:59.7500000,1374,44\n2024-03-01 00:00:01.0000000,396,109\n"
EXPECTED = {
    MOONCAKE: [TraceRequest(0.0, 512, 3, (0,)), TraceRequest(1.5, 1025, 7, (0, 1, 2))],
    AZURE: [TraceRequest(0.0, 1374, 44), TraceRequest(1.25, 396, 109)],
}


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "trace"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_trace(path)

    return read


@pytest.mark.parametrize("text", [MOONCAKE, AZURE], ids=["mooncake", "azure"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n \n"])
def test_any_encoding_and_line_end_gives_sorted_requests_from_time_zero(read, text, encoding, newline):
    assert read(("\n" + text).replace("\n", newline).encode(encoding)) == EXPECTED[text]


@pytest.mark.parametrize(
    "text",
    [
        "sep=;\nMy trace;;\n;;\n" + AZURE.replace(",", ";") + ";;\n",
        AZURE.replace(",", "\t").replace("ContextTokens", " context_tokens "),
        AZURE.replace("1374", '"1,374"').replace(",44", ", 44.0"),
        AZURE.replace("2024-03-01 00:00:01.0000000", "2024-03-01T01:00:01+01:00"),
        'id,"GeneratedTokens",TIMESTAMP,ContextTokens\na,109,2024/03/01 00:00:01,396\nb,44,2024/02/29 23:59:59.75,1374',
    ],
)
def test_spreadsheet_forms_of_an_azure_trace(read, text):
    assert read(text) == EXPECTED[AZURE]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (MOONCAKE + "\n{oops", r"line 4: .*'\{oops'.*one record on each line"),
        (MOONCAKE.replace('"output_length": 3', '"output_length": -3'), r"line 2: .*output_length.*-3"),
        (MOONCAKE.replace('"timestamp": 1000, ', ""), r"line 2: .*timestamp"),
        (MOONCAKE.replace("1000", '"nan"'), r"line 2: .*timestamp"),
        (MOONCAKE.replace("[0, 1, 2]", "[0, 1]"), r"line 1: input_length 1025 needs 3 hash_ids, not 2"),
        (AZURE.replace("396", "many"), r"line 3: ContextTokens is 'many'.*whole number"),
        (AZURE.replace("1374", "1.374"), r"line 2: ContextTokens is '1.374'"),
        (AZURE.replace(",", ";").replace("1374", "1,374"), r"line 2: ContextTokens is '1,374'"),
        (AZURE.replace("1374", "1,374"), r"line 2: .*4 values for 3 columns"),
        (AZURE.replace(",109", ""), r"line 3: .*2 values for 3 columns"),
        (AZURE.replace(",109", ",0"), r"line 3: GeneratedTokens is '0'"),
        (HEADER + "01/02/2024 10:00,1,1", r"line 2: TIMESTAMP is '01/02/2024 10:00'.*year first"),
        ("\ntime,in,out\n1,2,3", r"line 2: 'time,in,out'.*ContextTokens"),
        (AZURE.replace("Generated", "Output"), "line 1: the header .* has no GeneratedTokens"),
        (HEADER.encode() + b"\x8b", r"line 2: byte 0x8b.*UTF-8"),
        (HEADER, "holds no requests"),
        ("", "holds no requests"),
    ],
)
def test_a_bad_trace_is_refused_with_its_line_and_value(read, content, message):
    with pytest.raises(ConfigError, match=message):
        read(content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"Cannot read .*absent\.csv: No such file"):
        read_trace(tmp_path / "absent.csv")

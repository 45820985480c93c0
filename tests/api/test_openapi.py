import subprocess
import sys


def test_schemathesis_finds_no_server_error_and_no_reply_outside_the_schema(server, tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.url}/openapi.json", "--checks", checks]
    # Its coverage phase takes minutes on nested messages, so test_mutations.py does that job.
    command += ["--phases", "examples,fuzzing", "--max-examples", "25", "--seed", "1", "--no-color"]
    command += ["--suppress-health-check", "all", "--request-timeout", "60", "--generation-database", "none"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert server.metric("http_errors_total", status="500") == 0

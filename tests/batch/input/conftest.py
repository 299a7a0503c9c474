import pytest

from tests.batch.reading import open_rows


@pytest.fixture
def read(tmp_path):
    def read_file(name, content, **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        with open_rows(path, **options) as rows:
            listed = list(rows)
        assert rows.total == len(listed)
        return listed

    return read_file

from hypothesis import given, settings
from hypothesis import strategies as st

from langgraph_multiverse.store.codec.compression import Stream, compress, decompress

pieces = st.builds(lambda data, times: data * times, st.binary(min_size=1, max_size=80), st.sampled_from([1, 5, 3000]))


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(pieces, st.booleans()), max_size=8))
def test_pieces_are_read_back_whichever_process_wrote_each(writes):
    writer, reader = Stream(), Stream()
    for piece, by_another_process in writes:
        if by_another_process:
            writer = Stream(writer.text)
        assert reader.read(writer.write(piece)) == piece
        assert decompress(compress(piece)) == piece


def test_a_piece_that_repeats_an_earlier_one_takes_a_few_bytes_in_either_process():
    piece, writer = bytes(range(256)), Stream()
    assert len(writer.write(piece)) > 200
    assert len(Stream(writer.text).write(piece)) < 25 and len(writer.write(piece)) < 25

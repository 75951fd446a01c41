import recommender


def test_the_tables_learn_from_several_processes_and_are_never_copied(client):
    first, *_, last = recommender.train(client, rounds=3, batches=65)
    with client.session(recommender.SESSION, create=False) as s:
        copies = s.stats().copies
    client.delete_session(recommender.SESSION)

    assert last.batches == 3 * 65 * recommender.WRITERS
    assert first.error > 0.7
    assert last.error < 2 * recommender.NOISE
    # An item picked at random has a true rating of 0.
    assert last.recommended > 1.5
    assert copies == 0

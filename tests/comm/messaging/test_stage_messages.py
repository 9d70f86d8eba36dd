"""A large send moves while its sender stays away from MPI."""

from tests.support.jobs import run_script, succeeds

SCRIPT = """
    import os, time
    from hpctensor.comm.messaging.stage_messages import MessageQueue

    mesh, flag = ht.init_mesh(), os.environ["FLAG"]
    queue, data = MessageQueue(mesh, [0]), np.full(1 << 23, 7 - mesh.rank, np.uint8)
    if mesh.rank:
        assert queue.receive(30) == (0, "it is coming")
        mesh.comm.Recv(data, 0)
        assert (data == 7).all()
        open(flag, "w").close()
    else:
        queue.send(1, "it is coming", [mesh.comm.Isend(data, 1)])
        while not os.path.exists(flag):
            time.sleep(0.01)
    queue.close()
"""


def test_a_send_finishes_while_its_sender_is_busy(tmp_path):
    # Where a receiver may read the sender's memory, it needs no help.
    two_copies = {"OMPI_MCA_btl_vader_single_copy_mechanism": "none"}
    succeeds(run_script(2, SCRIPT, env={"FLAG": str(tmp_path / "arrived"), **two_copies}))

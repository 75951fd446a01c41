"""Targets that go through a real server. Each plays one round, and returns each input's outcome."""

import functools

from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from abuse.fuzz import named_ops, programs, requests, values
from abuse.fuzz.decoders import sometimes_garbled
from abuse.fuzz.script import Frame, Script
from tensord.ir.constant import to_bytes
from tensord.v1 import runtime_pb2 as pb
from tensord.wire.graphs import decode_program, encode_program
from tensord.wire.values import decode_elements
from tensord_server.rpc.inference.service import PUBLIC_NAME, SERVICE
from tensord_server.rpc.inference.v1 import inference_pb2

_RUNTIME = pb.DESCRIPTOR.services_by_name["Runtime"]
_METHODS = [
    (f"/{name}/{method.name}", GetMessageClass(method.input_type))
    for name, service in ((_RUNTIME.full_name, _RUNTIME), (PUBLIC_NAME, SERVICE))
    for method in service.methods
    if not method.client_streaming
]
_ACTIONS = [field.name for field in pb.Command.DESCRIPTOR.oneofs_by_name["action"].fields]
_ACTIONS += ["call", "call_model", "assign_variable", "run", "run_op"] * 8


def _session(dice, subject):
    return requests.DURABLE if dice.chance(0.2) else subject.scratch


def commands(dice, subject):
    """Any commands, with attachments that are mostly as they were announced."""
    outcomes = _any_commands(dice, subject, miscounts=0.02).play()
    subject.recover_sessions()
    return outcomes


def shortcut(dice, subject):
    # Here attachments come bare, so the server would rightly wait for ever for a missing byte.
    outcomes = _any_commands(dice, subject, miscounts=0).play_by_shortcut(dice)
    subject.recover_sessions()
    return outcomes


def _any_commands(dice, subject, miscounts):
    session = _session(dice, subject)
    sessions = [subject.scratch, requests.DURABLE, "", ""]

    def make_frame(blank):
        command, define = pb.Command(), {}
        if dice.chance(0.3):
            requests.fill(dice, command, sessions)
        requests.fill(dice, getattr(command, dice.choice(_ACTIONS)), sessions)
        if command.HasField("call") or dice.chance(0.05):
            program = programs.program(dice)
            define[command.call.program] = encode_program(program)
            if dice.chance(0.7):
                command.call.arguments[:] = _arguments(dice, program)
        command = sometimes_garbled(dice, command)
        command.sequence, command.session = blank.sequence, dice.text(*[session] * 9, "")
        sizes = [dice.choice([0, 4, 12, 12]) for _ in dice.few(2 * dice.chance(0.3))]
        command.attachments[:] = sizes + [dice.integer() % 2**64] * dice.chance(miscounts)
        chunks = [part for data in map(dice.randbytes, sizes) for part in (data[:5], data[5:])]
        chunks = [dice.garbled(chunk) if dice.chance(miscounts) else chunk for chunk in chunks]
        frame = Frame.of(command, chunks=chunks, define=define)
        return Frame(_unparsable(dice, frame.message)) if dice.chance(0.01) else frame

    script = Script(subject, session)
    for name in (*named_ops.VARIABLES, "sum/total") if dice.chance(0.2) else ():
        script.prepare(delete_variable={"name": name})
        script.prepare(assign_variable={"name": name, "value": requests.rows(dice)})
    for _ in range(16):
        script.add_input(make_frame)
    return script


def _unparsable(dice, data):
    while True:
        try:
            pb.ExecuteRequest.FromString(data := dice.garbled(data))
        except DecodeError:
            return data


def _arguments(dice, program):
    return [to_bytes(values.array(dice, type_)) for type_ in program.parameters]


def _program(mode, dice, subject):
    program = programs.program(dice, hostility=0.2 if mode == "never" else 0.05)
    message = encode_program(program)
    script = Script(subject, _session(dice, subject))
    for name, type_ in program.reads.items():
        script.prepare(delete_variable={"name": name})
        value = {"tensor": values.tensor(dice, type_, hostility=0)}
        script.prepare(assign_variable={"name": name, "value": value})

    def make_frame(command):
        command.MergeFrom(pb.Command(compile=mode, call={"arguments": _arguments(dice, program)}))
        return Frame.of(command, define={0: message})

    sequence = script.add_input(make_frame)
    if (outcomes := script.play()) == ["OK"]:
        reply, attachments = script.answers[sequence]
        # Raises unless each kernel gave what its rule had promised.
        decode_elements(decode_program(message).result_types, reply.results, attachments)
    return outcomes


def interpreted(dice, subject):
    return _program("never", dice, subject)


def compiled(dice, subject):
    return _program("strict", dice, subject)


def _graphs(mode, count, dice, subject):
    def make_frame(command):
        graph, inputs = named_ops.graph(dice)
        command.MergeFrom(pb.Command(compile=mode, run={"graph": graph, "inputs": inputs}))
        command.run.as_numbers = dice.chance(0.1)
        return Frame.of(command)

    script = Script(subject, _session(dice, subject))
    for _ in range(count):
        script.add_input(make_frame)
    return script.play()


def interpreted_graphs(dice, subject):
    return _graphs("never", 16, dice, subject)


def compiled_graphs(dice, subject):
    return _graphs("strict", 2, dice, subject)


def unary(dice, subject):
    """Any unary call of either protocol."""
    look = functools.partial(_look, subject, session := _session(dice, subject))
    outcomes, before = [], look()
    for _ in range(16):
        path, kind = dice.choice(_METHODS)
        requests.fill(dice, request := kind(), [session])
        data = request.SerializeToString()
        outcome, _ = subject.unary(path, dice.garbled(data) if dice.chance(0.15) else data)
        outcomes.append(outcome)
        if hasattr(request, "session"):
            after = look()
            assert outcome == "OK" or after[0][0] != "OK" or before == after, "it failed but wrote"
            before = after
    subject.check_memory()
    return outcomes


def _look(subject, session):
    asked = [("ListVariables", pb.ListVariablesRequest(session=session))]
    asked += [("ReadVariable", pb.ReadVariableRequest(session=session, name=n)) for n in "ab"]
    return [subject.unary(f"/tensord.v1.Runtime/{m}", r.SerializeToString()) for m, r in asked]


def inference(dice, subject):
    """A stream of the inference protocol, whose replies have a message but no code."""
    sent = [requests.inference(dice).SerializeToString() for _ in range(64)]
    sent = [dice.garbled(data) if dice.chance(0.1) else data for data in sent]
    ending, received = subject.stream(f"/{PUBLIC_NAME}/ModelStreamInfer", sent)
    assert (ending, len(received)) == ("OK", len(sent))
    errors = [inference_pb2.ModelStreamInferResponse.FromString(x).error_message for x in received]
    return ["refused" if subject.outcome(0, error) and error else "OK" for error in errors]


# Each with its number of inputs in a full run.
TARGETS = {
    commands: 50_000,
    shortcut: 30_000,
    unary: 15_000,
    inference: 100_000,
    interpreted: 20_000,
    interpreted_graphs: 40_000,
    compiled: 3_000,
    compiled_graphs: 1_500,
}

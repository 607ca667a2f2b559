"""The message handlers. Each imports torch only if it needs it: a deployed node starts a new
process for every message."""

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp

from client_app.protocol import BRIEFING

app = ClientApp()


@app.query("identify")
def identify(message: Message, context: Context) -> Message:
    """Tell the harness this node's partition and, if its node config says so, its role."""
    keys = ("partition-id", "num-partitions", "malicious")
    known = {key: context.node_config[key] for key in keys if key in context.node_config}
    return Message(RecordDict({BRIEFING: ConfigRecord({**known})}), reply_to=message)


@app.train()
def train(message: Message, context: Context) -> Message:
    from client_app.training import train_node

    return Message(train_node(message, context), reply_to=message)


@app.query("validate")
def validate(message: Message, context: Context) -> Message:
    from client_app.validation import vote

    return Message(vote(message, context), reply_to=message)

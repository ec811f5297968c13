"""Prefect automations that tell a notification block of failures and of new versions.

They run on the server, so a flow that was killed is reported too. For the same reason it is
their templates, and not our code, that must keep a file's name from being taken for markup.
"""

import json
from collections.abc import Sequence

from prefect.client.orchestration import SyncPrefectClient
from prefect.events.actions import SendNotification
from prefect.events.schemas.automations import AutomationCore, EventTrigger
from prefect.events.schemas.events import ResourceSpecification
from prefect.exceptions import ObjectNotFound, PrefectHTTPStatusError

from infra.errors import UserError
from tasks.reporting import HELD_BACK, PROMOTED

_NAME_PREFIX = "Tessera "
_EDITABLE = set(AutomationCore.model_fields) - {"owner_resource"}  # An update may not name that.
# No escape suits every service. Slack's client even turns "&lt;!channel&gt;" back into a mention,
# and a custom webhook puts its secrets in place of "{{name}}". So each character that means
# something to one of them gives way to one that looks like it, mostly its full-width form.
_FULL_WIDTH_OFFSET = 0xFEE0
_LOOKALIKES = {each: chr(ord(each) + _FULL_WIDTH_OFFSET) for each in "<>@&*~[]{}|\\"}
_LOOKALIKES |= {"`": "'", '"': "'"}


def _as_text(expression: str) -> str:
    """Return a Jinja template that shows a value on one line, with no markup, mention or link."""
    lookalikes = json.dumps(_LOOKALIKES, ensure_ascii=False)
    return (
        f"{{% for c in ({expression} or '')|string %}}"
        "{% set before = loop.previtem or ' ' %}"
        "{% if not c.isprintable() %} "
        # An underscore inside a word, as in IMG_1.jpg, starts no emphasis.
        "{% elif c == '_' and not before.isalnum() %}\N{FULLWIDTH LOW LINE}"
        "{% elif c == '/' and before == ':' and loop.nextitem == '/' %}\N{DIVISION SLASH}"
        f"{{% else %}}{{{{ {lookalikes}.get(c, c) }}}}{{% endif %}}"
        "{% endfor %}"
    )


_MODEL = _as_text("event.resource['prefect.resource.name']")
_REASON = _as_text("event.payload.reason")
_RUN = _as_text("flow_run.name")
_MESSAGE = _as_text("flow_run.state.message")
_LINK = "{{ flow_run|ui_url or '' }}"
_UPGRADES = {
    "{{ event.resource['prefect.resource.name'] }}": _MODEL,
    "{{ event.payload.reason }}": _REASON,
    "{{ flow_run.name }}": _RUN,
    "{{ flow_run.state.message }}": _MESSAGE,
    "{{ flow_run|ui_url }}": _LINK,
}
"""What the templates of earlier releases had, and what takes its place."""


def upgrade_automations(client: SyncPrefectClient) -> None:
    """Make the templates that an earlier release stored safe, and keep a person's edits to them."""
    for automation in client.read_automations():
        if not automation.name.startswith(_NAME_PREFIX):
            continue
        stored = automation.model_dump(include=_EDITABLE)
        is_changed = False
        for action in stored["actions"]:
            for field in action.keys() & {"subject", "body"}:
                upgraded = _upgraded(action[field])
                is_changed |= upgraded != action[field]
                action[field] = upgraded
        if is_changed:
            client.update_automation(automation.id, AutomationCore.model_validate(stored))


def _upgraded(template: str) -> str:
    for old, new in _UPGRADES.items():
        template = template.replace(old, new)
    return template


def subscribe(client: SyncPrefectClient, block: str, flows: Sequence[str]) -> None:
    """Create the automations that notify a block of these flows' failures and of new versions.

    `block` is a saved block's TYPE/NAME, as the UI shows it.
    """
    kind, _, name = block.partition("/")
    try:
        document = client.read_block_document_by_name(name, kind, include_secrets=False)
    except (ObjectNotFound, PrefectHTTPStatusError):
        document = None
    schema = document and document.block_schema
    if not document or not schema or "notify" not in schema.capabilities:
        raise UserError(
            f"The server has no notification block {block}. Add one under Blocks in Prefect's UI, "
            "and give its type and name, such as slack-webhook/team."
        )
    ours = {"prefect.resource.role": "flow", "prefect.resource.name": list(flows)}
    failed = EventTrigger(
        expect={"prefect.flow-run.Failed", "prefect.flow-run.Crashed"},
        match_related=ResourceSpecification.model_validate(ours),
    )
    messages = {
        "failures": (
            failed,
            "{{ flow.name }}/" + _RUN + ": {{ flow_run.state.name }}",
            f"{_MESSAGE}\n{_LINK}",
        ),
        "promotions": (EventTrigger(expect={PROMOTED}), f"{_MODEL} is the champion", _REASON),
        "held back": (EventTrigger(expect={HELD_BACK}), f"{_MODEL} was held back", _REASON),
    }
    for topic, (trigger, subject, body) in messages.items():
        # The subject is repeated, since several kinds of block send the body alone.
        send = SendNotification(
            block_document_id=document.id, subject=subject, body=f"{subject}. {body}"
        )
        title = f"{_NAME_PREFIX}{topic} to {block}"
        wanted = AutomationCore(name=title, trigger=trigger, actions=[send])
        existing = client.read_automations_by_name(wanted.name)
        actions = [action for old in existing for action in old.actions]
        if document.id in [getattr(action, "block_document_id", None) for action in actions]:
            continue  # A person may have edited it in the UI.
        for old in existing:  # The block was deleted, and made again under the same name.
            wanted.enabled = old.enabled
            client.delete_automation(old.id)
        client.create_automation(wanted)

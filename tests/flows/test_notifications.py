"""A name, a caption or an error stays text in whatever shows it."""

import re
import uuid
from types import SimpleNamespace

import pytest
from markdown_it import MarkdownIt
from prefect.blocks.notifications import CustomWebhookNotificationBlock
from prefect.client.orchestration import get_client
from prefect.events.actions import SendNotification
from prefect.events.schemas.automations import AutomationCore, EventTrigger
from prefect.server.events.jinja_filters import all_filters
from prefect.server.utilities import user_templates
from prefect.settings import PREFECT_API_URL, PREFECT_UI_URL, temporary_settings

from flows.deploy import notifications
from flows.deploy.deployments import register
from infra.progress import console
from tasks.reporting import markdown
from tests.support import tessera_here

NAMES = [
    "<!channel>",
    "!here> &lt;@U123&gt;",
    "@everyone <@&1>",
    "[click](https://example.com) ![](//example.com/a.png)",
    "<b>bold</b> **bold** _slanted_ ~~gone~~ ||hidden|| `code`",
    "a\n# heading\r\n> quote",
    '{{token}}", "channel": "\\u003c',
]


def render(template, **context):
    user_templates.register_user_template_filters(all_filters)
    user_templates.validate_user_template(template)
    return user_templates.render_user_template_sync(template, context)


def reason_as_sent(reason):
    return render(notifications._REASON, event={"payload": {"reason": reason}})


def is_plain(text):
    html = MarkdownIt("commonmark").enable("strikethrough").render(text)
    return re.findall(r"<\w+", html) == ["<p"]


@pytest.mark.parametrize("name", NAMES)
def test_a_notification_has_no_markup_mention_or_link(name):
    sent = reason_as_sent(name)
    assert is_plain(sent)
    assert not re.search(r'[<>@&|"\\\n]|://', sent)
    assert re.findall(r"[a-z]+", sent) == re.findall(r"[a-z]+", name)
    block = CustomWebhookNotificationBlock(
        name="team", url="http://127.0.0.1", json_data={"text": "{{body}}"}, secrets={"token": "x"}
    )
    assert block._build_request_args(sent, None)["json"] == {"text": sent}


def test_ordinary_words_are_sent_as_they_are():
    reason = "models:/birds/2: /data/IMG_0001 (é).jpg is 5% worse; see promote.min_samples!"
    assert reason_as_sent(reason) == reason
    assert reason_as_sent(None) == ""


def test_a_server_that_knows_no_address_of_its_own_gives_no_link():
    run = type("FlowRun", (SimpleNamespace,), {})(id=uuid.uuid4())
    with temporary_settings(restore_defaults=[PREFECT_API_URL, PREFECT_UI_URL]):
        assert render(notifications._LINK, flow_run=run) == ""


def test_an_earlier_releases_automation_is_made_safe_and_keeps_its_edits(services):
    body = "Ask Ada. {{ flow_run.state.message }}\n{{ flow_run|ui_url }}"
    old = AutomationCore(
        name="Tessera failures to slack-webhook/old",
        enabled=False,
        trigger=EventTrigger(expect={"never"}),
        actions=[SendNotification(block_document_id=uuid.uuid4(), body=body)],
    )
    with get_client(sync_client=True) as client:
        identity = client.create_automation(old)
        register([])
        upgraded = client.read_automation(identity)
        register([])
        assert client.read_automation(identity).actions == upgraded.actions
        client.delete_automation(identity)
    assert (upgraded.enabled, upgraded.trigger.expect) == (False, {"never"})
    sent = render(upgraded.actions[0].body, flow_run={"state": {"message": "<!channel>"}})
    assert sent.strip() == "Ask Ada. ＜!channel＞"


@pytest.mark.parametrize("name", NAMES)
def test_markdown_shows_a_name_as_it_is(name):
    (_, inline, _) = MarkdownIt("commonmark").parse(markdown.text(name))
    assert [(each.type, each.content) for each in inline.children] == [
        ("text", " ".join(name.split()))
    ]
    assert [each.type for each in MarkdownIt().parse(markdown.code_block([name]))] == ["code_block"]


def test_a_name_cannot_steer_the_terminal(tmp_path, capsys):
    name = "a\x1b[2J\x9b1mb"
    console.print(name)
    assert capsys.readouterr().err == "a [2J 1mb\n"
    assert "a [2J 1mb" in tessera_here("gc", tmp_path / name, status=2).stderr

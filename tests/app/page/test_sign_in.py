"""Sign-in and sign-out, with Glewlwyd as the provider."""

import time

import httpx
from playwright.sync_api import expect

from bodyrange.app.oidc import KEY_REFRESH_COOLDOWN_S
from tests.app.page.actions import ADMIN_TOKEN, get_button, open_page
from tests.fixtures.oidc import CLIENT_ID, REQUEST_SCOPE, USER_NAME, USER_PASSWORD


def test_user_signs_in_with_pkce_across_key_rotation_and_signs_out(browser, make_service, glewlwyd):
    def sign_in():
        get_button(page, "Sign in with your account").click()
        page.wait_for_url(f"{glewlwyd.url}/login.html?*")
        # The requests of the provider's login form, which then continues at callback_url.
        credentials = {"username": USER_NAME, "password": USER_PASSWORD}
        assert context.request.post(f"{glewlwyd.url}/api/auth/", data=credentials).ok
        grant_url = f"{glewlwyd.url}/api/auth/grant/{CLIENT_ID}"
        assert context.request.put(grant_url, data={"scope": REQUEST_SCOPE}).ok
        page.goto(httpx.URL(page.url).params["callback_url"] + "&g_continue")
        expect(page.locator("#user-name")).to_have_text(USER_NAME)

    settings = glewlwyd.settings | {"queue": "threads", "workers": 0, "tokens": f"ada:admin:{ADMIN_TOKEN}"}
    with make_service(**settings) as service, browser.new_context(base_url=service.url) as context:
        glewlwyd.register_client(f"{service.url}/")
        page = context.new_page()
        page.goto("/?code=forged&state=forged#archive")
        expect(page.get_by_role("dialog")).to_contain_text("It was not started in this tab.")
        page.goto("/#archive")
        sign_in()
        assert page.url == f"{service.url}/#archive"
        expect(get_button(page, "Search")).to_be_visible()

        glewlwyd.rotate_key()
        time.sleep(KEY_REFRESH_COOLDOWN_S)  # Until then, an unknown key ID does not refresh the key set.
        with page.expect_request(f"{glewlwyd.issuer}/end_session?*id_token_hint=*"):
            get_button(page, "Sign out").click()
        page.wait_for_url(f"{glewlwyd.url}/**")
        page.goto("/#archive")
        sign_in()

        headers = {"Authorization": f"Bearer {ADMIN_TOKEN}"}
        entries = service.http.get("/v1/audit?action=sign_in", headers=headers).json()["entries"]
        assert [(entry["who"], entry["address"]) for entry in entries] == [("oidc:alice", "127.0.0.1")] * 2


def test_api_token_shows_its_name_until_sign_out(page):
    open_page(page)
    expect(page.locator("#user-name")).to_have_text("ada")
    get_button(page, "Sign out").click()
    expect(page.get_by_role("dialog")).to_contain_text("This service needs a token.")
    expect(get_button(page, "Sign in with your account")).to_be_hidden()

// Saving changes a file's contents, and nothing else about it.
#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/xattr.h>

#include <fstream>
#include <sstream>

#include "support/processes.h"
#include "support/runs.h"

namespace fs = std::filesystem;

constexpr uid_t NOBODY = 65534;

static std::string read_file(const std::string & path) {
    std::stringstream bytes;
    bytes << std::ifstream(path, std::ios::binary).rdbuf();
    return bytes.str();
}

static std::string old_file(const std::string & path) {
    std::ofstream(path) << "old";
    return path;
}

static bool save(const std::string & path) {
    static const auto context = start(plain_model());
    if (last_position(context, 0) < 0) decode(context, {{0, 0, 100}});
    return llama_state_save_file(context.get(), path.c_str(), nullptr, 0);
}

static const std::string & state() {
    static const std::string bytes = (save("state"), read_file("state"));
    CHECK(bytes.size() > 50000);
    return bytes;
}

// Permissions do not apply to root.
static void as_ordinary_user(const std::function<void()> & test) {
    state();
    char folder[] = "/tmp/saving-XXXXXX";
    CHECK(mkdtemp(folder) && chmod(folder, 0777) == 0);
    in_child([&] {
        CHECK(chdir(folder) == 0 && (geteuid() != 0 || setuid(NOBODY) == 0));
        test();
    });
    fs::remove_all(folder);
}

static void descriptors() {
    for (const int descriptor : {memfd_create("state", 0), open(old_file("opened").c_str(), O_RDWR)}) {
        CHECK(save("/proc/self/fd/" + std::to_string(descriptor)));
        CHECK(lseek(descriptor, 0, SEEK_END) == off_t(state().size()));
        close(descriptor);
    }
    CHECK(read_file("opened") == state());
}

static void the_owner_and_attributes() {
    const char * path = "owned";
    old_file(path);
    const uid_t owner = geteuid() == 0 ? NOBODY : geteuid();
    CHECK(chown(path, owner, -1) == 0 && chmod(path, 0604) == 0);
    const bool has_attribute = setxattr(path, "user.origin", "here", 4, 0) == 0;
    CHECK(save(path) && read_file(path) == state());
    struct stat after;
    CHECK(stat(path, &after) == 0 && after.st_uid == owner && (after.st_mode & 0777) == 0604);
    CHECK(!has_attribute || getxattr(path, "user.origin", nullptr, 0) == 4);
}

static void a_read_only_file() {
    as_ordinary_user([] {
        CHECK(chmod(old_file("locked").c_str(), 0444) == 0);
        CHECK(!save("locked") && logged("Permission denied") && read_file("locked") == "old");
    });
}

static void a_read_only_folder() {
    as_ordinary_user([] {
        fs::create_directory("locked");
        const std::string path = old_file("locked/state");
        CHECK(chmod("locked", 0555) == 0);
        CHECK(save(path) && read_file(path) == state());
        CHECK(chmod("locked", 0755) == 0);
    });
}

static void a_bind_mounted_file_on_a_disk_that_fills() {
    state();
    in_child([] {
        fs::create_directory("disk");
        const bool can_mount = unshare(CLONE_NEWNS) == 0 && mount(nullptr, "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0;
        if (!can_mount) return skipped("this user may not mount");
        const std::string size = "size=" + std::to_string(state().size() * 3 / 2);
        CHECK(mount("tmpfs", "disk", "tmpfs", 0, size.c_str()) == 0);
        CHECK(mount(old_file("disk/real").c_str(), old_file("mounted").c_str(), nullptr, MS_BIND, nullptr) == 0);
        CHECK(save("mounted") && read_file("disk/real") == state());
        CHECK(!save("mounted") && logged("No space left") && read_file("disk/real") == state());
    });
}

static void a_hard_link_to_a_mapped_model() {
    const std::string path = Blueprint().write("linked"), before = read_file(path);
    fs::create_hard_link(path, "link");
    auto model = load(path);
    CHECK(!save("link") && logged("mapped") && read_file(path) == before);
    model.reset();
    CHECK(save("link") && read_file(path) == state());
}

int main(int argc, char ** argv) {
    return run_tests({
        {"descriptors", descriptors},
        {"the owner and attributes", the_owner_and_attributes},
        {"a read-only file", a_read_only_file},
        {"a read-only folder", a_read_only_folder},
        {"a bind-mounted file on a disk that fills", a_bind_mounted_file_on_a_disk_that_fills},
        {"a hard link to a mapped model", a_hard_link_to_a_mapped_model},
    }, argc, argv);
}

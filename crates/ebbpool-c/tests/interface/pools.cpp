// Settings, default pools, reports and errors.
#include "rig.hpp"

static ebbpool_pool_info info_of(const ebbpool_pool* pool) {
  ebbpool_pool_info info;
  OK(ebbpool_pool_describe(pool, &info, sizeof info));
  return info;
}

TEST(an_argument_overrides_a_variable) {
  setenv("EBBPOOL_LIMIT", "32MiB", 1);
  CHECK(info_of(Rig().pool).limit_bytes == 32 * MiB);
  CHECK(info_of(Rig({"limit=8MiB"}).pool).limit_bytes == 8 * MiB);
  CHECK(info_of(Rig({"limit="}).pool).limit_bytes == EBBPOOL_NONE);
  CHECK(stats_of(Rig({"Initial-Size = 4MiB"}).pool).held_bytes == 4 * MiB);
  CHECK(stats_of(Rig({"upstream=cuda"}).pool).chunked && stats_of(Rig({"legacy_ipc=yes"}).pool).chunked);
  CHECK(!stats_of(Rig().pool).chunked && !info_of(Rig({"backend=host"}).pool).on_gpu);
}

TEST(a_bad_value_names_its_setting_or_its_variable) {
  ebbpool_pool* pool = nullptr;
  for (const std::string name : {"backend", "device", "limit", "soft_limit", "slack", "initial_size", "headroom",
                                 "release", "pressure", "upstream", "legacy_ipc", "shareable", "control", "track"}) {
    INVALID(create({(name + "=plenty").c_str()}, &pool), (name + ": ").c_str());
    std::string variable = "EBBPOOL_";
    for (const char letter : name) variable += static_cast<char>(std::toupper(letter));
    setenv(variable.c_str(), "plenty", 1);
    INVALID(create({}, &pool), variable.c_str());
    INVALID(ebbpool_default_pool(EBBPOOL_CURRENT_DEVICE, &pool), variable.c_str());
    unsetenv(variable.c_str());
  }
  INVALID(create({"limt=1GiB"}, &pool), "no setting \"limt\"");
  INVALID(create({"limit"}, &pool), "name=value");
  setenv("EBBPOOL_LIMIT", "1KiB", 1);
  INVALID(create({}, &pool), "EBBPOOL_LIMIT=1KiB");
  setenv("EBBPOOL_DEVICE", "999", 1);
  CHECK(create({"limit="}, &pool) != EBBPOOL_OK && error_says("EBBPOOL_DEVICE=999") && pool == nullptr);
}

TEST(sizes_are_parsed_for_the_device) {
  const Rig rig;
  std::uint64_t bytes;
  OK(ebbpool_parse_size(rig.pool, "1.5 GB", &bytes));
  CHECK(bytes == 1'500'000'000);
  OK(ebbpool_parse_size(rig.pool, "50%", &bytes));
  CHECK(bytes == info_of(rig.pool).device_total_bytes / 2);
  INVALID(ebbpool_parse_size(rig.pool, "lots", &bytes), "lots");
}

TEST(threads_get_one_default_pool_until_another_is_set) {
  ebbpool_pool* found[8];
  on_threads(8, [&](int i) { OK(ebbpool_default_pool(i % 2 ? 0 : EBBPOOL_CURRENT_DEVICE, &found[i])); });
  for (ebbpool_pool* pool : found) CHECK(pool == found[0] && ebbpool_pool_release(pool) == EBBPOOL_OK);
  const Rig rig;
  const auto is_default = [](const ebbpool_pool* pool) {
    bool is, is_of_its_device;
    OK(ebbpool_is_default_pool(pool, &is));
    OK(ebbpool_is_default_of_its_device(pool, &is_of_its_device));
    CHECK(is == is_of_its_device);
    return is;
  };
  OK(ebbpool_pool_retain(found[0]));
  CHECK(is_default(found[0]) && !is_default(rig.pool));
  OK(ebbpool_set_default_pool(rig.pool));
  CHECK(!is_default(found[0]) && is_default(rig.pool));
  CHECK(succeeds_in_a_child([&] { CHECK(!is_default(rig.pool)); }));
  OK(ebbpool_pool_release(found[0]));
  OK(ebbpool_default_pool(0, found));
  CHECK(found[0] == rig.pool);
  OK(ebbpool_pool_release(found[0]));
  INVALID(ebbpool_default_pool(-2, found), "-2");
}

TEST(a_report_fills_exactly_the_size_that_it_is_given) {
  const Rig rig;
  rig.allocate(5);
  std::vector<std::uint64_t> words(sizeof(ebbpool_stats) / 8 + 2, 7);
  auto* out = reinterpret_cast<ebbpool_stats*>(words.data());
  OK(ebbpool_get_stats(rig.pool, out, 8));
  CHECK(words[0] == 5 && words[1] == 7);
  OK(ebbpool_get_stats(rig.pool, out, sizeof *out + 8));
  CHECK(words[1] == 5 && words[words.size() - 2] == 0 && words.back() == 7);
}

TEST(the_last_error_belongs_to_a_thread_and_outlasts_successes) {
  const Rig rig({"limit=8MiB"});
  void* pointer = rig.allocate(MiB);
  CHECK(ebbpool_allocate(rig.pool, 9 * MiB, rig.stream, &pointer) == EBBPOOL_OUT_OF_MEMORY);
  OK(ebbpool_free(rig.pool, pointer));
  std::thread([] { CHECK(*ebbpool_last_error() == 0 && ebbpool_pool_retain(nullptr) != EBBPOOL_OK); }).join();
  ebbpool_out_of_memory lack;
  ebbpool_last_out_of_memory(&lack, sizeof lack);
  CHECK(error_says("9") && lack.requested_bytes == 9 * MiB && lack.live_bytes == MiB && lack.limit_bytes == 8 * MiB);
  INVALID(ebbpool_free(rig.pool, pointer), "not a live pointer");
  ebbpool_last_out_of_memory(&lack, sizeof lack);
  CHECK(lack.requested_bytes == 0);
}

TEST(a_null_argument_is_named_and_takes_nothing) {
  const Rig rig;
  const ebbpool_buffer live = rig.filled(1, 0);
  void* out;
  std::uint64_t word;
  INVALID(ebbpool_set_default_pool(nullptr), "`pool`");
  INVALID(ebbpool_pool_retain(nullptr), "`pool`");
  INVALID(ebbpool_pool_describe(nullptr, nullptr, 0), "`pool`");
  INVALID(ebbpool_parse_size(nullptr, "1", &word), "`pool`");
  INVALID(ebbpool_get_stats(nullptr, nullptr, 0), "`pool`");
  INVALID(ebbpool_trim(nullptr, 0, true, nullptr, 0), "`pool`");
  INVALID(ebbpool_compact(nullptr, true, nullptr, 0), "`pool`");
  INVALID(ebbpool_stream_create(nullptr, 0, &out), "`pool`");
  INVALID(ebbpool_stream_attach(nullptr, nullptr, 0), "`pool`");
  INVALID(ebbpool_stream_release(nullptr, nullptr), "`pool`");
  INVALID(ebbpool_stream_synchronize(nullptr, nullptr), "`pool`");
  INVALID(ebbpool_allocate(nullptr, 1, nullptr, &out), "`pool`");
  INVALID(ebbpool_allocate_aligned(nullptr, 1, 1, nullptr, &out), "`pool`");
  INVALID(ebbpool_free(nullptr, &out), "`pool`");
  INVALID(ebbpool_free_on(nullptr, &out, nullptr), "`pool`");
  INVALID(ebbpool_on_collect(nullptr, nullptr, nullptr, nullptr, nullptr), "`pool`");
  INVALID(ebbpool_on_out_of_memory(nullptr, nullptr, nullptr, nullptr, nullptr), "`pool`");
  INVALID(ebbpool_remove_hook(nullptr, 1), "`pool`");
  INVALID(ebbpool_buffer_create(nullptr, 1, nullptr, &word), "`pool`");
  INVALID(ebbpool_pool_create(nullptr, nullptr), "`out`");
  INVALID(ebbpool_default_pool(0, nullptr), "`out`");
  INVALID(ebbpool_parse_size(rig.pool, "1", nullptr), "`out`");
  INVALID(ebbpool_stream_create(rig.pool, 0, nullptr), "`out`");
  INVALID(ebbpool_allocate(rig.pool, 1, nullptr, nullptr), "`out`");
  INVALID(ebbpool_allocate_aligned(rig.pool, 1, 1, nullptr, nullptr), "`out`");
  INVALID(ebbpool_buffer_create(rig.pool, 1, nullptr, nullptr), "`out`");
  INVALID(ebbpool_buffer_wrap(rig.pool, &word, 1, nullptr, nullptr, nullptr, nullptr), "`out`");
  INVALID(ebbpool_buffer_view(live, 0, 1, nullptr), "`out`");
  INVALID(ebbpool_parse_size(rig.pool, nullptr, &word), "`text`");
  INVALID(ebbpool_buffer_write(live, 0, nullptr, 1, nullptr), "`from`");
  INVALID(ebbpool_buffer_read(live, 0, nullptr, 1, nullptr), "`to`");
  INVALID(ebbpool_buffer_fill(live, 0, 1, nullptr, 1, nullptr), "`pattern`");
  OK(ebbpool_pool_release(nullptr));
  OK(ebbpool_trim(rig.pool, 0, true, nullptr, sizeof(ebbpool_trimmed)));
  ebbpool_last_out_of_memory(nullptr, sizeof(ebbpool_out_of_memory));
  CHECK(returns(live) && rig.live() == 0);
}

TEST(the_limit_and_the_peaks_can_change_in_use) {
  const Rig rig;
  rig.allocate(4 * MiB);
  OK(ebbpool_free(rig.pool, rig.allocate(64 * MiB)));
  OK(ebbpool_set_limit(rig.pool, 2 * MiB));
  void* pointer;
  FAILS(ebbpool_allocate(rig.pool, 8 * MiB, rig.stream, &pointer), OUT_OF_MEMORY, "limit");
  CHECK(info_of(rig.pool).limit_bytes == 2 * MiB && stats_of(rig.pool).peak_live_bytes == 68 * MiB);
  OK(ebbpool_reset_peaks(rig.pool));
  CHECK(stats_of(rig.pool).peak_live_bytes == 4 * MiB && stats_of(rig.pool).peak_held_bytes == 4 * MiB);
  OK(ebbpool_set_limit(rig.pool, EBBPOOL_NONE));
  CHECK(info_of(rig.pool).limit_bytes == EBBPOOL_NONE && rig.allocate(8 * MiB) != nullptr);
}

TEST(a_peer_is_a_gpu) {
  const Rig rig;
  OK(ebbpool_share_with(rig.pool, static_cast<std::int32_t>(info_of(rig.pool).device)));
  INVALID(ebbpool_share_with(rig.pool, -1), "-1");
  if (on_gpu(rig.pool)) FAILS(ebbpool_share_with(rig.pool, 999), UNAVAILABLE, "999");
}

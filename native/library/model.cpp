#include "library/model.h"

#include <algorithm>

#include "library/error.h"
#include "operators/operands.h"
#include "operators/pte_schema.h"
#include "system/threads.h"

namespace nibble {
namespace {

// The places of fields in library.fbs.
enum ModelField {
  kFeatures,
  kName,
  kVocabSize,
  kMaxContext,
  kDefaultContext,
  kInt8KvCache,
  kCacheGroups,
  kProgramBytes,
  kProgramCrc,
  kBosId,
  kStopIds,
  kSuppressedIds,
  kSampling,
  kAcceptance,
  kTokenizer,
  kNoTokenizer,
  kText
};
enum GroupField { kKind, kLayers, kKvHeads, kHeadDim, kWindow, kFloats };

constexpr int kMaxGroups = 64;
constexpr int64_t kMaxPageBytes = 1 << 30;

constexpr std::string_view kFeatureNames[] = {
    "backend:fused", "cache:attention", "cache:groups",   "cache:state",
    "encoding:int4", "encoding:int4i",  "encoding:int8",  "encoding:fp32",
    "encoding:fp16", "encoding:bf16",   "encoding:int3",  "encoding:int5",
    "encoding:int6", "encoding:int3i",  "encoding:int5i", "encoding:int6i"};

bool is_known(std::string_view feature) {
  constexpr std::string_view kOperator = "operator:";
  if (feature.substr(0, kOperator.size()) != kOperator) {
    return std::count(std::begin(kFeatureNames), std::end(kFeatureNames), feature) > 0;
  }
  const std::string name = "nibblelm::" + std::string(feature.substr(kOperator.size())) + ".out";
  return std::any_of(std::begin(kOperators), std::end(kOperators),
                     [&](const Operator& op) { return op.name == name; });
}

Member library_member(Bytes file) {
  const auto has = [&](size_t at, std::string_view magic) {
    return file.size() >= at + magic.size() && !std::memcmp(&file[at], magic.data(), magic.size());
  };
  if (!has(pte::kIdentifierAt, "ET12")) {
    throw Error(NIBBLELM_BAD_FILE, "The file is not a .pte. `nibblelm export` makes one.");
  }
  expect_of_file(has(pte::kHeaderMagicAt, "eh00"), "its program has no weights");
  if (const auto member = find_member(file, "extra/nibblelm/library.bin")) return *member;
  throw Error(NIBBLELM_UNSUPPORTED,
              "The file is older than the C library, or is for the xnnpack back end. Export it "
              "again with --backend fused.");
}

FlatTable readable_root(const Member& member) {
  const FlatTable root = FlatTable::root(member.content);
  for (const std::string_view feature : root.vector<std::string_view>(kFeatures)) {
    if (is_known(feature)) continue;
    throw Error(NIBBLELM_UNSUPPORTED, "The file needs " + std::string(feature.substr(0, 100)) +
                                          ", which this library lacks. Upgrade it.");
  }
  return root;
}

int count_in(const FlatTable& table, int field, int64_t most) {
  const int count = table.scalar<int32_t>(field);
  expect_of_file(count >= 1 && count <= most, "a size in it is out of range");
  return count;
}

std::vector<int32_t> token_ids(const FlatTable& root, int field, int vocab_size) {
  std::vector<int32_t> ids = root.vector<int32_t>(field);
  for (const int32_t id : ids) {
    expect_of_file(id >= 0 && id < vocab_size, "it names a token outside its vocabulary");
  }
  return ids;
}

CacheType cache_type(const FlatTable& root, int asked) {
  expect_argument(asked >= NIBBLELM_KV_CACHE_DEFAULT && asked <= NIBBLELM_KV_CACHE_INT8,
                  "kv_cache is not a nibblelm_kv_cache.");
  const bool int8 = asked ? asked == NIBBLELM_KV_CACHE_INT8 : root.flag(kInt8KvCache);
  return int8 ? CacheType::kInt8 : CacheType::kFp16;
}

CacheGroup read_group(const FlatTable& table, CacheType type) {
  const auto kind = table.scalar<uint8_t>(kKind);
  expect_of_file(kind <= CacheGroup::kState, "it has an unknown kind of cache");
  CacheGroup group{CacheGroup::Kind(kind), count_in(table, kLayers, 1 << 16), 0, 0};
  if (kind == CacheGroup::kWindowed) group.window = count_in(table, kWindow, INT32_MAX);
  group.layer_bytes = kind == CacheGroup::kState
                          ? int64_t{sizeof(float)} * count_in(table, kFloats, INT32_MAX)
                          : cache_layer_bytes(count_in(table, kKvHeads, operands::kMaxHeads),
                                              count_in(table, kHeadDim, kMaxHeadDim), type);
  expect_of_file(group.page_bytes() <= kMaxPageBytes, "a size in it is out of range");
  return group;
}

std::vector<CacheGroup> read_groups(const FlatTable& root, CacheType type) {
  const auto tables = root.vector<FlatTable>(kCacheGroups);
  expect_of_file(!tables.empty() && tables.size() <= kMaxGroups, "a size in it is out of range");
  std::vector<CacheGroup> groups;
  for (const FlatTable& table : tables) groups.push_back(read_group(table, type));
  return groups;
}

int thread_count(int asked) {
  expect_argument(asked >= 0 && asked <= kMaxThreads, "threads must be from 0 to 256.");
  return asked ? asked : default_threads();
}

const char* kernels_name(const char* asked) {
  try {
    return find_tiles(asked ? asked : "").name;
  } catch (const std::invalid_argument& error) {
    throw Error(NIBBLELM_INVALID_ARGUMENT, std::string("kernels: ") + error.what() + ".");
  }
}

}  // namespace

Model::Model(Memory file, const nibblelm_model_options& options)
    : file_(std::move(file)),
      member_(library_member(file_.bytes())),
      root_(readable_root(member_)),
      name(root_.string(kName)),
      vocab_size(count_in(root_, kVocabSize, operands::kMaxRows)),
      max_context(std::min<int>(count_in(root_, kMaxContext, INT32_MAX), operands::kMaxPositions)),
      default_context(count_in(root_, kDefaultContext, max_context)),
      kv_cache(cache_type(root_, options.kv_cache)),
      cache_groups(read_groups(root_, kv_cache)),
      bos_id(token_ids(root_, kBosId, vocab_size)),
      stop_ids(token_ids(root_, kStopIds, vocab_size)),
      suppressed_ids(token_ids(root_, kSuppressedIds, vocab_size)),
      sampling(root_.table(kSampling)),
      acceptance(root_.vector<FlatTable>(kAcceptance)),
      program_(slice(file_.bytes(), 0, root_.scalar<uint64_t>(kProgramBytes)), vocab_size),
      executor_(thread_count(options.threads), kernels_name(options.kernels)) {
  if (!root_.has(kTokenizer)) return;
  tokenizer_.emplace(root_.view<uint8_t>(kTokenizer));
  text_.emplace(root_.view<uint8_t>(kText), *tokenizer_);
}

const Tokenizer& Model::tokenizer() const {
  if (tokenizer_) return *tokenizer_;
  throw Error(NIBBLELM_UNSUPPORTED,
              "The file takes only token ids here. " + std::string(root_.string(kNoTokenizer)));
}

const TextFormat& Model::text() const {
  tokenizer();
  return *text_;
}

std::vector<int32_t> Model::tokenize(std::string_view text, bool literal) const {
  std::vector<int32_t> ids = literal ? tokenizer().encode_literal(text) : tokenizer().encode(text);
  if (!bos_id.empty() && (ids.empty() || ids[0] != bos_id[0])) ids.insert(ids.begin(), bos_id[0]);
  return ids;
}

bool Model::is_intact() const {
  const Bytes program = slice(file_.bytes(), 0, root_.scalar<uint64_t>(kProgramBytes));
  return crc32(member_.content) == member_.crc &&
         crc32(program) == root_.scalar<uint32_t>(kProgramCrc);
}

void Model::step(const std::vector<TensorView>& inputs, float* logits, int rows) const {
  // Mutexes are not fair. Whoever is next holds the queue, or a long prompt would go again at once.
  std::unique_lock queue(queue_);
  const std::lock_guard turn(turn_);
  queue.unlock();
  program_.run(executor_, inputs, logits, rows);
}

}  // namespace nibble
